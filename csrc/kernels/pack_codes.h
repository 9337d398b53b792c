#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// An index outside [0, 2**bits) throws on the CPU. CUDA, which cannot tell the host, clamps it.
struct PackCodes {
  const int64_t* indices;  // (rows, m)
  int64_t rows;
  CodeFormat format;
  uint8_t* codes;  // (rows, format.bytes())
};

void pack_codes(CpuContext& context, const PackCodes& args);
void pack_codes(CudaContext& context, const PackCodes& args);

}  // namespace torchpq
