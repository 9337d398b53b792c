#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// One bit for x > 0, most significant bit first, each row zero-padded to a byte.
struct LshEncode {
  Floats x;  // (rows, width)
  int64_t rows;
  int64_t width;   // >= 1
  uint8_t* codes;  // (rows, ceil(width / 8))
};

void lsh_encode(CpuContext& context, const LshEncode& args);
void lsh_encode(CudaContext& context, const LshEncode& args);

}  // namespace torchpq
