// The words that every kernel contract shares. Arrays are dense and row-major, and aligned to their
// element only: a view may start anywhere in its storage.
#pragma once

#include <cstdint>

namespace torchpq {

enum class Dtype : uint8_t { kFloat32, kFloat16, kBfloat16, kFloat64 };

// The squared distance and the count of differing bits ascend; the others descend. kCosine is the
// inner product over the row's length, or 0 where its square is 0 in float32. Its queries come
// normalised, though a rotation into fewer dimensions may have shortened them since.
enum class Metric : uint8_t { kL2, kIp, kHamming, kCosine };

// An operand too large to convert up front. Only l2norm and argmax are given kFloat64.
struct Floats {
  const void* data;
  Dtype dtype;
};

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// A row of codes: `m` indices of `bits` bits, least significant bit first, zero-padded to a byte.
struct CodeFormat {
  int64_t m;
  int bits;

  constexpr int64_t bytes() const { return ceil_div<int64_t>(m * bits, 8); }
};

// Rows of two's-complement integers of 4 or 8 bits, which stand for integer * scale in float32.
struct ScalarCodes {
  const uint8_t* codes;  // (rows, format.bytes()), where format.m is the width of a row
  const float* scales;   // (rows)
  CodeFormat format;
};

struct Codebook {
  const float* data;  // (m, ksub, dsub)
  int64_t m;
  int64_t ksub;
  int64_t dsub;

  constexpr int64_t dim() const { return m * dsub; }
};

// What an op may hold beyond its outputs and contiguous copies of its inputs.
constexpr int64_t kScratchLimit = int64_t{1} << 30;

}  // namespace torchpq
