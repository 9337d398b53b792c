#include <numeric>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"
#include "kernels/quantizer_steps.h"

namespace torchpq::TORCHPQ_SET {
namespace {

void finish_slice(const FinishStage& args, int64_t row, int64_t group) {
  const int64_t dsub = args.codebook.dsub;
  const int64_t first = row * args.start.dim + group * dsub;
  const float* codeword = steps::codeword_of(args, row, group);
  const bool shows_faults = codeword == nullptr && !steps::is_masked(args.start, row);
  F32 squares{};
  for_each_vector(dsub, [&](int64_t i, auto lanes) {
    const auto read = [&](const auto* rows) { return load_floats(rows + first + i, lanes); };
    const F32 chosen = codeword == nullptr ? F32{} : load_floats(codeword + i, lanes);
    const F32 error = read(args.seen) - chosen;
    F32 quantized = args.stage == 0 ? chosen : read(args.quantized) + chosen;
    if (shows_faults) with_type(args.start.x, [&](const auto* x) { quantized += 0 * read(x); });
    squares = multiply_add(error, error, squares);
    store_first(args.quantized + first + i, quantized, lanes);
    store_first(args.slope + first + i, args.stage == 0 ? error : read(args.slope) + error, lanes);
    if (args.next != nullptr) store_first(args.next + first + i, read(args.left) - chosen, lanes);
  });
  steps::note_choice(args, row, group, reduce(squares, plus));
}

}  // namespace

void start_stages(const CpuContext& context, const StartStages& args) {
  with_type(args.x, [&](const auto* x) {
    for_each_item(context, args.rows, 5 + args.dim / 2, [&](int64_t row) {
      const bool is_usable = args.is_usable[row] = steps::is_usable(args, row);
      for_each_vector(args.dim, [&](int64_t i, auto lanes) {
        const int64_t at = row * args.dim + i;
        store_first(args.left + at, is_usable ? load_floats(x + at, lanes) : F32{}, lanes);
      });
    });
  });
}

void finish_stage(const CpuContext& context, const FinishStage& args) {
  for_each_item(context, args.start.rows, 20 * args.codebook.m + args.start.dim, [&](int64_t row) {
    for (int64_t group = 0; group < args.codebook.m; ++group) finish_slice(args, row, group);
  });
}

void summarize_stages(const CpuContext& /*context*/, const SummarizeStages& args) {
  int64_t usable = 0;
  for (int64_t row = 0; row < args.rows; ++row)
    args.ends[row] = usable += args.is_usable[row] ? 1 : 0;
  steps::note_loss(args, std::accumulate(args.errors, args.errors + args.slices, 0.0), usable);
}

void find_revivals(const CpuContext& context, const FindRevivals& args) {
  const int64_t size = args.codewords.size;
  for_each_item(context, args.codewords.count() / size, 200 * size, [&](int64_t codebook) {
    std::vector<int64_t> turns(size);
    int64_t idlers = 0;
    for (int64_t i = 0; i < size; ++i)
      turns[i] = steps::age(args, codebook * size + i) ? ++idlers : 0;
    for (int64_t i = 0; i < size; ++i) {
      for (int candidate = 0; candidate < FindRevivals::kCandidates; ++candidate) {
        steps::draw_candidate(args, codebook * size + i, candidate, turns[i], idlers);
      }
    }
  });
}

void aim_codewords(const CpuContext& context, const AimCodewords& args) {
  for_each_item(context, args.codewords.count(), 10 + args.dsub / 2, [&](int64_t codeword) {
    float* to = args.targets + codeword * args.dsub;
    if (const float* target = steps::target_of(args, codeword)) {
      std::copy_n(target, args.dsub, to);
    } else {
      std::fill_n(to, args.dsub, 0.F);
    }
  });
}

void move_codewords(const CpuContext& context, const MoveCodewords& args) {
  for_each_item(context, args.codewords.count(), 50 + args.dsub, [&](int64_t codeword) {
    const int64_t first = codeword * args.dsub;
    const float* target = args.targets + first;
    const steps::Move move = steps::move_of(
        args, codeword, std::all_of(target, target + args.dsub, [](float x) { return x == 0; }));
    for (int64_t i = 0; i < args.dsub; ++i) {
      args.next_values[first + i] = move.from(args.values[first + i], target[i]);
    }
    steps::note_move(args, codeword, move);
  });
}

}  // namespace torchpq::TORCHPQ_SET
