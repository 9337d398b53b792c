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

// kWidth values of a row as they are stored: integers, or float16 as 16 bits. Four must start at a
// multiple of four, in rows that whole_words<4>() accepts.
template <int kBits, int kWidth>
struct ScalarPiece {
  uint32_t word;

  __device__ static ScalarPiece load(const uint8_t* row, uint32_t dim) {
    using Four = std::conditional_t<kBits == 8, uint32_t, uint16_t>;
    using Word = std::conditional_t<kWidth == 4, Four, uint8_t>;
    const uint32_t word = __ldg(reinterpret_cast<const Word*>(row + dim / (8 / kBits)));
    return {kWidth == 1 && kBits == 4 ? word >> dim % 2 * 4 : word};
  }

  __device__ float at(int i, float scale) const { return scalar_value<kBits>(word, i, scale); }
};

template <int kWidth>
struct ScalarPiece<16, kWidth> {
  Piece<__half, kWidth> halves;

  __device__ static ScalarPiece load(const uint8_t* row, uint32_t dim) {
    return {load_piece<kWidth>(reinterpret_cast<const __half*>(row) + dim)};
  }

  __device__ float at(int i, float scale) const { return __fmul_rn(halves[i], scale); }
};

// Whether every `kValues` values of a row can be read by one aligned load.
template <int kValues>
bool whole_words(const ScalarCodes& stored) {
  return stored.format.m % kValues == 0 && aligned(stored.codes, kValues * stored.format.bits / 8);
}

#pragma nv_exec_check_disable
template <int kNarrow = 4, int kWide = 8, class Body>
__host__ __device__ void with_bits(int bits, const Body& body) {
  if (bits == kWide) return body(std::integral_constant<int, kWide>{});
  body(std::integral_constant<int, kNarrow>{});
}

}  // namespace torchpq::cuda
