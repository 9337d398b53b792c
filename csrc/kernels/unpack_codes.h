#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The inverse of pack_codes. Padding bits are ignored.
struct UnpackCodes {
  const uint8_t* codes;  // (rows, format.bytes())
  int64_t rows;
  CodeFormat format;
  int64_t* indices;  // (rows, m)
};

void unpack_codes(CpuContext& context, const UnpackCodes& args);
void unpack_codes(CudaContext& context, const UnpackCodes& args);

}  // namespace torchpq
