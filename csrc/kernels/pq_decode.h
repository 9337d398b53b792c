#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// Copies codewords, so their dtype does not matter.
struct PqDecode {
  const uint8_t* codes;  // (rows, format.bytes())
  int64_t rows;
  CodeFormat format;
  const uint8_t* codebook;  // (m, 2**bits, codeword_bytes)
  int64_t codeword_bytes;   // even
  uint8_t* decoded;         // (rows, m, codeword_bytes)
};

void pq_decode(CpuContext& context, const PqDecode& args);
void pq_decode(CudaContext& context, const PqDecode& args);

}  // namespace torchpq
