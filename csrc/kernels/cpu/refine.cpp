// The candidates of each query are scored and selected as the rows of one list are.
#include "kernels/cpu/scalar_rows.h"
#include "kernels/cpu/search/plain_scorer.h"

namespace torchpq::TORCHPQ_SET {

struct ScaledHalves {
  const Float16* values;
  float scale;

  ScaledHalves operator+(int64_t count) const { return {values + count, scale}; }
};

inline F32 load_floats(ScaledHalves row, int64_t count) {
  return first_lanes(load_floats(row.values, count) * row.scale, count);
}

// In this namespace, so that with_rows is found by its argument.
struct PreciseVectors : Refinement {};

template <class Body>
void with_rows(const PreciseVectors& stored, const Body& body) {
  const auto rows_of = [&]<class Row, class Value>(const Value* values) {
    body([values, scales = stored.scales, dim = stored.dim](int64_t row) {
      return Row{values + row * dim, scales[row]};
    });
  };
  if (stored.bits == 8) {
    rows_of.template operator()<ScalarRow<8>>(static_cast<const uint8_t*>(stored.values));
  } else {
    rows_of.template operator()<ScaledHalves>(static_cast<const Float16*>(stored.values));
  }
}

namespace {

// Candidates lie anywhere in memory, so a few are asked for at once.
constexpr int64_t kCandidatesAtOnce = 16;

void settle_candidates(const Refinement& args, const int64_t* candidates, const ListQuery& query,
                       Leaders& leaders) {
  const int64_t bytes = args.dim * args.bits / 8;
  std::array<uint32_t, kCandidatesAtOnce> rows;
  for (int64_t next = 0; next < args.each;) {
    int64_t count = 0;
    for (; next < args.each && count < kCandidatesAtOnce; ++next) {
      const int64_t row = candidates[next];
      if (row < 0 || row >= args.rows) continue;
      rows[count++] = static_cast<uint32_t>(row);
      prefetch(args.scales + row, sizeof(float));
      prefetch(static_cast<const uint8_t*>(args.values) + row * bytes, bytes);
    }
    query.settle(Rows(rows.data(), count), leaders);
  }
}

}  // namespace

void refine(const CpuContext& context, const Refinement& args) {
  const PreciseVectors stored{args};
  const Lists one_list{.rows = args.rows, .centroids = args.centre};
  const VectorSearch search({args.queries, args.count, args.metric, one_list, args.top}, args.dim,
                            args.dim);
  const int64_t cycles = args.each * (100 + args.dim / 2) + 20 * args.top.k;
  for_each_range(context, args.count, cycles, [&](Range own) {
    PlainScorer scorer(stored, args.dim);
    ListQuery query(search, scorer);
    Leaders leaders(SerialContext(), 1, std::clamp<int64_t>(args.each, 1, args.top.k));
    for (int64_t index = own.begin; index < own.end; ++index) {
      leaders.reset(0);
      query.set(0, index, 0);
      settle_candidates(args, args.candidates + index * args.each, query, leaders);
      write_results(leaders, 0, args.top, args.metric, index * args.top.k);
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
