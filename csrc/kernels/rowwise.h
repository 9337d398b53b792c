// Ops on each row by itself.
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

// Each row over its length, which neither overflows nor underflows. A zero row stays zero, and one
// that is not finite gets a NaN.
struct Normalize {
  const float* x;  // (rows, width)
  int64_t rows;
  int64_t width;  // >= 1
  float* unit;    // (rows, width)
};

void normalize(CpuContext& context, const Normalize& args);
void normalize(CudaContext& context, const Normalize& args);

// x times the transposed matrix, in float32. A row's bits do not depend on the other rows.
struct Rotate {
  const float* x;       // (rows, width)
  const float* matrix;  // (outputs, width)
  int64_t rows;
  int64_t width;    // >= 1
  int64_t outputs;  // >= 1
  float* rotated;   // (rows, outputs)
};

void rotate(CpuContext& context, const Rotate& args);
void rotate(CudaContext& context, const Rotate& args);

// The first NaN of each row, or else its first largest value. -0.0 equals 0.0.
struct Argmax {
  Floats x;  // (rows, width)
  int64_t rows;
  int64_t width;     // >= 1
  int64_t* indices;  // (rows)
};

void argmax(CpuContext& context, const Argmax& args);
void argmax(CudaContext& context, const Argmax& args);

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
