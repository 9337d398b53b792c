// The scratch memory of the bounded scan, for one batch of queries.
#pragma once

#include "kernels/cuda/search/schedule.cuh"

namespace torchpq::cuda {

struct alignas(8) Candidate {
  int row;
  int list;
};

struct Workspace {
  // A count of candidates that sends its query to the exact scan.
  static constexpr unsigned kOverflowed = 1u << 30;

  BoundedPlan plan;
  Grouping grouping;

  // Narrowed queries, `plan.steps` steps each: one a pair, or one a query. Within a step, word
  // 4t + i lies at 4i + t, so that ldmatrix hands lane t the words that it holds of each row.
  uint32_t* vectors;
  float4* terms;  // (pairs): what a Bound needs to know of each

  Grade* thresholds;      // (queries)
  Candidate* candidates;  // (queries, capacity)

  QueryList unsettled;  // of all batches: the queries left to the exact scan

  // Zeroed for each batch. They follow unsettled.count in memory.
  unsigned long long* items_taken;  // (2): by the full pass and by the sample pass
  unsigned* candidate_counts;       // (queries), also beyond the capacity
  Grade* slots;  // (queries, slots): the complement of the best sampled grade; 0 is empty
  char* zeroed_end;

  Workspace(CudaContext& context, const Problem& problem, const BoundedPlan& plan);

  void clear(CudaContext& context, bool first_batch) const {
    auto* begin = first_batch ? reinterpret_cast<char*>(unsettled.count)
                              : reinterpret_cast<char*>(items_taken);
    zero(context, begin, zeroed_end - begin);
  }

  __device__ void store_word(int vector, int word, uint32_t value) const {
    const int place = (word & ~15) | (word & 3) << 2 | (word >> 2 & 3);
    vectors[int64_t{vector} * plan.steps * (kStepBytes / 4) + place] = value;
  }
};

// Each query's threshold: the plan.sample_rank-th best of its slots, or kNoGrade.
void find_thresholds(CudaContext& context, int64_t queries, const Workspace& workspace);

}  // namespace torchpq::cuda
