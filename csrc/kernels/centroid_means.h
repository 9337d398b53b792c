#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The update of m side-by-side k-means problems. The bits of the result depend on neither threads
// nor scheduling. A cluster of no weight gets zeros; a label outside [0, k) is skipped.
struct CentroidMeans {
  Floats x;      // (rows, m, dsub), finite
  int64_t rows;  // may be 0
  int64_t m;
  int64_t dsub;
  int64_t k;
  const int32_t* labels;  // (rows, m)
  const float* weights;   // (rows, m), finite and >= 0, or null for ones
  float* means;           // (m, k, dsub)
  float* totals;          // (m, k): the weight of each cluster
};

void centroid_means(CpuContext& context, const CentroidMeans& args);
void centroid_means(CudaContext& context, const CentroidMeans& args);

}  // namespace torchpq
