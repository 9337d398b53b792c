// The warp-wide matrix instructions of sm_80 and newer. Lane 4g + t holds:
//   A (16 rows):    words 0 and 2 of row g, words 1 and 3 of row g + 8, each the t-th of its four
//   B (8 columns):  both words of column g, likewise
//   C (16 x 8):     columns 2t and 2t + 1 of row g, then of row g + 8
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// kBfloat16 and kInt8Terms start a sum, where tile_product.cuh multiplies them.
enum class Operands { kFloat16, kBfloat16, kInt8, kInt8Terms, kBits };

#define TORCHPQ_MMA(c, shape)                                                            \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : c(sums[0]), c(sums[1]), c(sums[2]), c(sums[3])                                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// Adds a b, over 32 bytes a row. The product of bits is the popcount of their AND.
template <Operands kOperands, class Sum>
__device__ void mma(Sum* sums, uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (kOperands == Operands::kFloat16) {
    TORCHPQ_MMA("+f", "m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (kOperands == Operands::kBfloat16) {
    TORCHPQ_MMA("+f", "m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (kOperands == Operands::kInt8 || kOperands == Operands::kInt8Terms) {
    TORCHPQ_MMA("+r", "m16n8k32.row.col.s32.s8.s8.s32");
  } else {
    TORCHPQ_MMA("+r", "m16n8k256.row.col.s32.b1.b1.s32.and.popc");
  }
}

#undef TORCHPQ_MMA

// Over 8 float16 dimensions.
__device__ inline void half_mma(float* sums, uint2 a, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(b));
}

// Each lane names 16 bytes. Word i of lane 4g + t is word t of those named by lane 8i + g.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// The same, with each matrix of 8 by 8 halves transposed.
__device__ inline uint4 load_transposed_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ inline uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Adds the squares of what pack_halves kept.
__device__ inline float add_squares(float sum, uint32_t halves) {
  const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
  return fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, sum));
}

// Three parts that add up to the value exactly, then a zero. A product with kThreeOnes sums them.
__device__ inline uint2 in_three_bfloat16(float value) {
  const auto head = [](float of) { return __float_as_uint(of) & 0xffff0000; };
  const float rest = value - __uint_as_float(head(value)),
              last = rest - __uint_as_float(head(rest));
  return {head(rest) | head(value) >> 16, head(last) >> 16};
}

constexpr uint2 kThreeOnes = {0x3f803f80, 0x3f80};

// Shifts the sign of `value` into `signs` from below, in one instruction. The GPU's NaN is
// positive.
__device__ inline uint32_t push_sign(uint32_t signs, int value) {
  return __funnelshift_l(value, signs, 1);
}
__device__ inline uint32_t push_sign(uint32_t signs, float value) {
  return push_sign(signs, __float_as_int(value));
}

}  // namespace torchpq::cuda
