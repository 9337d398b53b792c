#pragma once

#include "kernels/context.h"
#include "kernels/pq_search.h"

namespace torchpq {

// Searches the probed lists, whose rows stand for centroid + decode(code). The l2 score is
// |(query - centroid) - decode(code)|^2. Probe -1 is skipped and a repeated probe counts once.
// Other probes outside the lists, and bounds outside 0 <= start <= end <= rows, throw on the CPU
// and are clamped on CUDA. Lists may leave gaps and come in any order, but do not overlap.
struct IvfpqSearch {
  PqSearch search;
  const int64_t* probes;       // (top.queries, nprobe)
  int64_t nprobe;              // may be 0
  int64_t lists;               // may be 0
  const float* centroids;      // (lists, m * dsub)
  const int64_t* list_starts;  // (lists)
  const int64_t* list_ends;    // (lists)
};

void ivfpq_search(CpuContext& context, const IvfpqSearch& args);
void ivfpq_search(CudaContext& context, const IvfpqSearch& args);

}  // namespace torchpq
