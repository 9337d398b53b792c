#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The codeword nearest to each sub-vector, by float32 sums of squared differences. Ties go to the
// lowest codeword, a NaN distance never wins, and 0 stands where all are NaN.
// k-means assigns through this kernel, with any ksub and 32 bits a code: an int32 array.
struct PqEncode {
  Floats x;  // (rows, m * dsub)
  int64_t rows;
  Codebook codebook;
  CodeFormat format;  // 1 to 16 bits, or 32
  uint8_t* codes;     // (rows, format.bytes())
};

void pq_encode(CpuContext& context, const PqEncode& args);
void pq_encode(CudaContext& context, const PqEncode& args);

}  // namespace torchpq
