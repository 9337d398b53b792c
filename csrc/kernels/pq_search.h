#pragma once

#include "kernels/context.h"
#include "kernels/top_k.h"

namespace torchpq {

// Searches rows that stand for decode(code).
struct PqSearch {
  const float* queries;  // (top.queries, m * dsub)
  Codebook codebook;
  const uint8_t* codes;  // (top.rows, format.bytes())
  CodeFormat format;
  Metric metric;
  TopK<float> top;
};

void pq_search(CpuContext& context, const PqSearch& args);
void pq_search(CudaContext& context, const PqSearch& args);

}  // namespace torchpq
