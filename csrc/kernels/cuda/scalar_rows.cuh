// Reads scalar codes as floats.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// Integer `i` of a word, times the scale. Its bits become the low ones of 2^23, which takes two
// fast instructions where a conversion is one slow one. The product is never fused into what
// follows.
template <int kBits>
__device__ float scalar_value(uint32_t word, int i, float scale) {
  constexpr uint32_t kSigns = kBits == 8 ? 0x80808080 : 0x88888888, kTwoTo23 = 0x4b000000;
  const uint32_t unsigned_word = word ^ kSigns;
  const uint32_t bits = kBits == 8 ? __byte_perm(unsigned_word, kTwoTo23, 0x7650 + i)
                                   : (unsigned_word >> 4 * i & 0xf) | kTwoTo23;
  return __fmul_rn(__uint_as_float(bits) - (0x1p23f + (1 << (kBits - 1))), scale);
}

// The place of a value in a row.
template <int kBits>
struct ScalarPlace {
  const uint8_t* row;
  uint32_t dim;
  float scale;
};

// Four values must start at a multiple of four, in rows that whole_words<4>() accepts.
template <int kWidth, int kBits>
__device__ Piece<float, kWidth> load_piece(ScalarPlace<kBits> place) {
  using Four = std::conditional_t<kBits == 8, uint32_t, uint16_t>;
  using Word = std::conditional_t<kWidth == 4, Four, uint8_t>;
  uint32_t word = __ldg(reinterpret_cast<const Word*>(place.row + place.dim / (8 / kBits)));
  if (kWidth == 1 && kBits == 4) word >>= place.dim % 2 * 4;
  Piece<float, kWidth> piece;
  for (int i = 0; i < kWidth; ++i) piece.values[i] = scalar_value<kBits>(word, i, place.scale);
  return piece;
}

// Whether every `kValues` values of a row can be read by one aligned load.
template <int kValues>
bool whole_words(const ScalarCodes& stored) {
  return stored.format.m % kValues == 0 && aligned(stored.codes, kValues * stored.format.bits / 8);
}

#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void with_bits(int bits, const Body& body) {
  if (bits == 8) return body(std::integral_constant<int, 8>{});
  body(std::integral_constant<int, 4>{});
}

}  // namespace torchpq::cuda
