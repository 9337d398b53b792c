// The first and last steps of a ShortlistLinear, around its Hamming search and its row_products.
#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The lsh_encode of x times the transposed projection, plus the offset, in float32. A row's bits do
// not depend on the other rows.
struct HashInputs {
  Floats x;  // (rows, width); float32 on the CPU
  int64_t rows;
  int64_t width;            // >= 1
  const float* projection;  // (bits, width)
  const float* offset;      // (bits)
  int64_t bits;             // >= 1
  uint8_t* codes;           // (rows, ceil(bits / 8))
};

void hash_inputs(CpuContext& context, const HashInputs& args);
void hash_inputs(CudaContext& context, const HashInputs& args);

// Each product goes to the place that it picked, and all other places get -inf.
struct SpreadProducts {
  const float* products;  // (count, k)
  const int64_t* picks;   // (count, k): ascending, within [0, places)
  int64_t count;
  int64_t k;  // may be 0
  int64_t places;
  void* logits;  // (count, places)
  Dtype dtype;   // theirs; float32 on the CPU
};

void spread_products(CpuContext& context, const SpreadProducts& args);
void spread_products(CudaContext& context, const SpreadProducts& args);

}  // namespace torchpq
