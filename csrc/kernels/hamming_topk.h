#pragma once

#include "kernels/context.h"
#include "kernels/top_k.h"

namespace torchpq {

// Searches binary codes by the number of differing bits.
struct HammingTopk {
  const uint8_t* queries;  // (top.queries, bytes)
  const uint8_t* codes;    // (top.rows, bytes)
  int64_t bytes;           // >= 1
  bool sorted;             // false: the same rows in row order, empty slots last
  TopK<int32_t> top;
};

void hamming_topk(CpuContext& context, const HammingTopk& args);
void hamming_topk(CudaContext& context, const HammingTopk& args);

}  // namespace torchpq
