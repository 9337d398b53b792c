// What the kernels of quantizer.h decide for one row or codeword, on either device.
#pragma once

#include <cfloat>

#include "kernels/quantizer.h"
#include "kernels/storage_steps.h"

namespace torchpq::steps {

TORCHPQ_STEP bool is_masked(const StartStages& args, int64_t row) {
  return args.mask != nullptr && !args.mask[row];
}

TORCHPQ_STEP bool is_usable(const StartStages& args, int64_t row) {
  return !is_masked(args, row) && args.squares[row] <= FLT_MAX;
}

// Returns the slice's codeword, or null unless its row is usable.
TORCHPQ_STEP const float* codeword_of(const FinishStage& args, int64_t row, int64_t group) {
  const Codebook& book = args.codebook;
  if (!args.start.is_usable[row]) return nullptr;
  return book.data + (group * book.ksub + args.labels[row * book.m + group]) * book.dsub;
}

TORCHPQ_STEP void note_choice(const FinishStage& args, int64_t row, int64_t group, float error) {
  const int64_t slice = row * args.codebook.m + group;
  const int64_t label = args.start.is_usable[row] ? args.labels[slice] : -1;
  args.indices[(row * args.stages + args.stage) * args.codebook.m + group] = label;
  args.clusters[slice] =
      static_cast<int32_t>(label < 0 ? -1 : args.stage * args.codebook.ksub + label);
  args.errors[slice] = error;
}

TORCHPQ_STEP void note_loss(const SummarizeStages& args, double errors, int64_t usable) {
  const double share =
      args.weight / static_cast<double>((usable + (usable == 0)) * args.row_values);
  *args.loss = static_cast<float>(share * errors);
  *args.rate = static_cast<float>(2 * share);
}

// Returns whether it has been idle for long enough. A call with fewer rows than there are codewords
// counts for its share, so that small batches do not take a large codebook for dead.
TORCHPQ_STEP bool age(const FindRevivals& args, int64_t codeword) {
  const int64_t stage = args.codewords.stage_of(codeword);
  const int64_t total = args.places.total(stage);
  const int64_t size = args.codewords.size;
  const float share = total >= size ? 1 : static_cast<float>(total) / static_cast<float>(size);
  const float idle = args.hits[codeword] > 0 ? 0 : args.idle[codeword] + share;
  args.next_idle[codeword] = idle;
  if (codeword == stage * args.codewords.groups * size) args.has_rows[stage] = total > 0 ? 1 : 0;
  return idle >= args.patience;
}

// The codeword is number `turn`, from 1, of the `idlers` in its codebook; or 0 if it is none.
TORCHPQ_STEP void draw_candidate(const FindRevivals& args, int64_t codeword, int candidate,
                                 int64_t turn, int64_t idlers) {
  // A prime above any number of rows, so that its multiples visit each place once, far apart.
  constexpr uint64_t kStride = 2'654'435'761;
  const Places& places = args.places;
  const int64_t stage = args.codewords.stage_of(codeword);
  const int64_t total = places.total(stage);
  const bool is_dead = turn > 0 && turn <= total;
  int64_t row = -1;
  if (is_dead) {
    const int64_t fair = total / idlers;
    const int64_t each =
        fair > FindRevivals::kCandidates ? FindRevivals::kCandidates : fair + (fair == 0);
    // Stages get different rows, as a row that is one stage's codeword leaves the next nothing.
    const uint64_t seed =
        stage * args.codewords.size + static_cast<uint64_t>(args.calls[0]) * 7919 % (1 << 26);
    const uint64_t rival = (turn + seed) * each + candidate % each;
    const int64_t place =
        static_cast<int64_t>(rival % total * kStride % total) - places.before(stage);
    if (is_within(place, places.own(stage))) row = count_below(places.ends, places.rows, place + 1);
  }
  const int64_t slice =
      (stage * places.rows + row) * args.codewords.groups + args.codewords.group_of(codeword);
  args.candidates[codeword * FindRevivals::kCandidates + candidate] = row;
  args.candidate_errors[codeword * FindRevivals::kCandidates + candidate] =
      row < 0 ? 0 : args.errors[slice];
  if (candidate == 0) args.is_dead[codeword] = is_dead;
}

// Null for zeros.
TORCHPQ_STEP const float* target_of(const AimCodewords& args, int64_t codeword) {
  if (!args.is_dead[codeword]) return args.means + codeword * args.dsub;
  const int64_t first = codeword * FindRevivals::kCandidates;
  int64_t worst = first;
  for (int64_t other = first + 1; other < first + FindRevivals::kCandidates; ++other) {
    if (args.candidate_errors[other] > args.candidate_errors[worst]) worst = other;
  }
  const int64_t row = args.candidates[worst];
  const int64_t stage = args.codewords.stage_of(codeword);
  if (!is_within(row, args.rows) || stage >= args.stages) return nullptr;
  return args.inputs +
         ((stage * args.rows + row) * args.codewords.groups + args.codewords.group_of(codeword)) *
             args.dsub;
}

struct Move {
  float step;  // the share of the way to its target
  float count;
  float idle;

  constexpr float from(float value, float target) const {
    return step == 1 ? target : step == 0 ? value : value + step * (target - value);
  }
};

TORCHPQ_STEP Move move_of(const MoveCodewords& args, int64_t codeword, bool is_target_zero) {
  const bool may_move = !(args.is_cosine && is_target_zero);
  if (args.is_dead[codeword] && may_move) return {1, args.weight, 0};
  const float rate = args.has_rows[args.codewords.stage_of(codeword)] * args.weight;
  const float fresh = rate * args.hits[codeword];
  const float count = (1 - rate) * args.counts[codeword] + fresh;
  return {args.follows && may_move && fresh > 0 ? fresh / count : 0, count, args.idle[codeword]};
}

TORCHPQ_STEP void note_move(const MoveCodewords& args, int64_t codeword, Move move) {
  args.next_counts[codeword] = move.count;
  args.next_idle[codeword] = move.idle;
  if (codeword == 0 && args.calls != nullptr) *args.next_calls = *args.calls + (*args.has_rows > 0);
}

}  // namespace torchpq::steps
