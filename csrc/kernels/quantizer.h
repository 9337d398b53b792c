// The steps of a VectorQuantizer around its assignments and means. A row has `groups` slices, and
// each stage has a codebook for each.
#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// A row is usable unless it is masked or its squared length is not finite. The others become zeros.
struct StartStages {
  Floats x;  // (rows, dim)
  int64_t rows;
  int64_t dim;
  const bool* mask;      // (rows), or null
  const float* squares;  // (rows)
  bool* is_usable;       // (rows)
  float* left;           // (rows, dim)
};

void start_stages(CpuContext& context, const StartStages& args);
void start_stages(CudaContext& context, const StartStages& args);

// Takes a stage's codewords away from what is left of the rows. Stage 0 starts the two sums.
struct FinishStage {
  StartStages start;
  int64_t stage;
  int64_t stages;
  Codebook codebook;
  const int32_t* labels;  // (rows, groups): the codewords nearest to `seen`
  const float* seen;      // (rows, dim): `left` itself, or its unit slices
  const float* left;      // (rows, dim)
  float* next;            // (rows, dim), which may be `left`; null at the last stage
  float* quantized;       // (rows, dim): the sum of the codewords; NaN where x is not finite
  float* slope;           // (rows, dim): the sum of seen - codeword
  int64_t* indices;       // (rows, stages, groups); these two are -1 unless the row is usable
  int32_t* clusters;      // (rows, groups): stage * ksub + label
  float* errors;          // (rows, groups): the squared length of seen - codeword
};

void finish_stage(CpuContext& context, const FinishStage& args);
void finish_stage(CudaContext& context, const FinishStage& args);

// The count is that of the values that the stages quantized in usable rows, or in one if none is.
struct SummarizeStages {
  const float* errors;  // (slices)
  int64_t slices;
  const bool* is_usable;  // (rows)
  int64_t rows;           // may be 0
  int64_t row_values;     // stages * dim
  float weight;
  int64_t* ends;  // (rows), as in Places
  float* loss;    // weight * the sum of the errors / count
  float* rate;    // 2 * weight / count, which turns a slope into the loss's gradient
};

void summarize_stages(CpuContext& context, const SummarizeStages& args);
void summarize_stages(CudaContext& context, const SummarizeStages& args);

// Arrays of all codewords are (stages, groups, size).
struct Codewords {
  int64_t stages;
  int64_t groups;
  int64_t size;

  constexpr int64_t count() const { return stages * groups * size; }
  constexpr int64_t stage_of(int64_t codeword) const { return codeword / size / groups; }
  constexpr int64_t group_of(int64_t codeword) const { return codeword / size % groups; }
};

// The usable rows of all ranks have places 0 to total - 1, and this rank's start at `before`.
struct Places {
  const int64_t* ends;  // (rows): how many of this rank's rows up to each are usable
  int64_t rows;         // may be 0
  int64_t stages;       // for which this rank has them
  const int64_t* all;   // (codewords.stages, 2): before and total; null if there is no other rank

  constexpr int64_t own(int64_t stage) const {
    return rows > 0 && stage < stages ? ends[rows - 1] : 0;
  }
  constexpr int64_t before(int64_t stage) const { return all != nullptr ? all[2 * stage] : 0; }
  constexpr int64_t total(int64_t stage) const {
    return all != nullptr ? all[2 * stage + 1] : own(stage);
  }
};

// Finds the codewords that have been idle for `patience` calls, as many as there are rows, and for
// each up to kCandidates rows that no other has.
struct FindRevivals {
  static constexpr int kCandidates = 8;

  Codewords codewords;
  Places places;
  const float* hits;     // the rows that each got in this call, on all ranks
  const float* idle;     // calls since its last row
  const float* errors;   // (places.stages, places.rows, groups)
  const int64_t* calls;  // (1): seeds the choice of rows
  float patience;
  float* next_idle;
  bool* is_dead;
  int64_t* candidates;      // (..., kCandidates): a row, or -1 if it is not this rank's
  float* candidate_errors;  // (..., kCandidates): or else 0
  float* has_rows;          // (stages): 1 if any rank has, or else 0
};

void find_revivals(CpuContext& context, const FindRevivals& args);
void find_revivals(CudaContext& context, const FindRevivals& args);

// Where each codeword is to go, as this rank's term of a sum: to the mean of its rows, or if it is
// dead to the first of its worst served candidates.
struct AimCodewords {
  Codewords codewords;
  int64_t dsub;
  const float* means;  // (..., dsub)
  const bool* is_dead;
  const int64_t* candidates;
  const float* candidate_errors;  // summed over the ranks
  const float* inputs;            // (stages, rows, groups, dsub)
  int64_t stages;
  int64_t rows;
  float* targets;  // (..., dsub)
};

void aim_codewords(CpuContext& context, const AimCodewords& args);
void aim_codewords(CudaContext& context, const AimCodewords& args);

// One step of the moving averages. A dead codeword starts anew at its target, with one row. Each
// output may be its input.
struct MoveCodewords {
  Codewords codewords;
  int64_t dsub;
  const float* values;   // (..., dsub)
  const float* targets;  // (..., dsub)
  const float* counts;   // the moving average of `hits`
  const float* hits;
  const float* idle;
  const bool* is_dead;
  const float* has_rows;
  float weight;    // of this call
  bool follows;    // or else only dead codewords move
  bool is_cosine;  // then none moves to zero, which would be nearer than any at a wide angle
  float* next_values;
  float* next_counts;
  float* next_idle;
  const int64_t* calls = nullptr;  // (1), or null: a call without rows does not count
  int64_t* next_calls = nullptr;
};

void move_codewords(CpuContext& context, const MoveCodewords& args);
void move_codewords(CudaContext& context, const MoveCodewords& args);

}  // namespace torchpq
