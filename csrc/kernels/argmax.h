#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The first NaN of each row, or else its first largest value. -0.0 equals 0.0.
struct Argmax {
  Floats x;  // (rows, width)
  int64_t rows;
  int64_t width;     // >= 1
  int64_t* indices;  // (rows)
};

void argmax(CpuContext& context, const Argmax& args);
void argmax(CudaContext& context, const Argmax& args);

}  // namespace torchpq
