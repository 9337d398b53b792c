#pragma once

#include "kernels/context.h"
#include "kernels/top_k.h"

namespace torchpq {

// Searches uncompressed points.
struct Knn {
  const float* queries;  // (top.queries, dim)
  Floats points;         // (top.rows, dim)
  int64_t dim;           // >= 1
  Metric metric;
  TopK<float> top;
};

void knn(CpuContext& context, const Knn& args);
void knn(CudaContext& context, const Knn& args);

}  // namespace torchpq
