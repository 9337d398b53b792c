#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The length of each row. Neither overflows nor underflows where the result fits its dtype.
struct L2norm {
  Floats x;  // (rows, width)
  int64_t rows;
  int64_t width;  // may be 0
  bool squared;
  void* norms;  // (rows): double for float64 input, else float
};

void l2norm(CpuContext& context, const L2norm& args);
void l2norm(CudaContext& context, const L2norm& args);

}  // namespace torchpq
