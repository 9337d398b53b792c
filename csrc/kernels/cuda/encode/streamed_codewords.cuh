// The nearest codeword, where the codebook is too wide or too large to stay in shared memory. Rows
// stay in registers, and one pass over the tensor cores streams all codewords past them.
#pragma once

#include "kernels/cuda/encode/labels.cuh"

namespace torchpq::cuda {

// One sub-quantizer.
struct Assignment {
  const float* x;  // (rows, dim)
  int64_t rows;
  const float* codewords;  // (count, dim)
  int64_t count;
  int64_t dim;
  Labels labels;  // row i has place i * m + sub
  int64_t m;
  int64_t sub;
};

// Whether the rows fit in registers, and are enough to fill the device or to make the pass short.
bool suits_streaming(const Device& device, const Assignment& job);

void stream_codewords(CudaContext& context, const Device& device, const Assignment& job);

}  // namespace torchpq::cuda
