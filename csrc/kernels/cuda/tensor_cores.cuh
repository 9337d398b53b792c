// The warp-wide matrix instructions of sm_80 and newer. Lane 4g + t holds:
//   A (16 rows):    words 0 and 2 of row g, words 1 and 3 of row g + 8, each the t-th of its four
//   B (8 columns):  both words of column g, likewise
//   C (16 x 8):     columns 2t and 2t + 1 of row g, then of row g + 8
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// d = a b + c over 16 float16 dimensions.
__device__ inline void mma(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1, const float (&c)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%11,%12,%13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "f"(c[0]), "f"(c[1]), "f"(c[2]),
        "f"(c[3]));
}

// Over 8 float16 dimensions.
__device__ inline void mma(float (&d)[4], uint2 a, uint32_t b, const float (&c)[4]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%7,%8,%9,%10};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(b), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]));
}

// d = popcount(a & b) + c over 256 bits.
__device__ inline void mma(int (&d)[4], uint4 a, uint32_t b0, uint32_t b1, const int (&c)[4]) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
      "{%8,%9}, {%10,%11,%12,%13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]),
        "r"(c[3]));
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Each lane names 16 bytes. Lane 4g + t gets word t of those named by lanes g, g + 8, g + 16, g
// + 24.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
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

// Shifts the sign of `value` into `signs` from below, in one instruction. The GPU's NaN is
// positive.
__device__ inline uint32_t push_sign(uint32_t signs, int value) {
  return __funnelshift_l(value, signs, 1);
}
__device__ inline uint32_t push_sign(uint32_t signs, float value) {
  return push_sign(signs, __float_as_int(value));
}

}  // namespace torchpq::cuda
