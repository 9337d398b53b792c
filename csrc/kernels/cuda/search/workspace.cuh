// The scratch memory of the bounded scan, for one batch of queries. 32 bits index all of it.
#pragma once

#include "kernels/cuda/search/schedule.cuh"

namespace torchpq::cuda {

struct alignas(8) Entry {
  int query;
  uint32_t start;  // for a Bound's query_term() in the pass to come
};

struct Workspace {
  BoundedPlan plan;
  Grouping grouping;

  // Narrowed queries, `plan.steps` steps each: one a place, or one a query.
  uint32_t* vectors;
  Entry* entries;  // (places)
  float4* terms;   // (places): what a Bound needs to know of each pair

  Grade* thresholds;  // (queries)
  Candidates candidates;

  QueryList unsettled;  // of all batches: the queries left to the exact scan

  // Zeroed for each batch, like the candidates' counts. They follow unsettled.count in memory.
  unsigned long long* items_taken;  // (2): by the full pass and by the sample pass
  Grade* slots;  // (queries, slots): the complement of the best sampled grade; 0 is empty
  char* zeroed_end;

  Workspace(CudaContext& context, const Problem& problem, const BoundedPlan& plan);

  void clear(CudaContext& context, bool first_batch) const {
    auto* begin = first_batch ? reinterpret_cast<char*>(unsettled.count)
                              : reinterpret_cast<char*>(items_taken);
    zero(context, begin, zeroed_end - begin);
  }

  // For plans.h, after the batch is rescored. It waits for the GPU.
  void tally_batch(CudaContext& context, int64_t queries) const;

  __device__ void enter_pair(int place, Entry entry, float4 pair_terms) const {
    entries[place] = entry;
    terms[place] = pair_terms;
  }

  __device__ const uint4* chunks_of(int vector) const {
    return reinterpret_cast<const uint4*>(vectors) + static_cast<uint32_t>(vector * plan.steps * 4);
  }

  __device__ void store_word(int vector, int step, int word, uint32_t value) const {
    vectors[(vector * plan.steps + step) * kStepWords + place_in_step(word)] = value;
  }
};

}  // namespace torchpq::cuda
