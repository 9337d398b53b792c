// What an instruction set must provide, in 16-byte vectors that any processor has.
#pragma once

#include "kernels/cpu/simd/types.h"

namespace torchpq::portable {

constexpr int kRegisters = 16;

// a * b + c, fused or not, but the same way each time.
inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

// The lanes where a <= b; never one that holds a NaN.
inline LaneSet at_most(F32 a, F32 b) {
  const I32 bits = (a <= b) & I32{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

// No step is a float32 subnormal, which torch.set_flush_denormal would turn to zero.
inline F32 from_float16(Halves halves) {
  const I32 bits = __builtin_convertvector(halves, I32);
  const I32 magnitude = bits & 0x7fff;
  const I32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const I32 subnormal = std::bit_cast<I32>(__builtin_convertvector(magnitude, F32) * 0x1p-24F);
  return std::bit_cast<F32>((magnitude < 0x400 ? subnormal : normal) | (bits >> 15) << 31);
}

inline I32 from_int8(Vector<int8_t, kLanes> bytes) {
  return __builtin_convertvector(__builtin_convertvector(bytes, Vector<int16_t, kLanes>), I32);
}

// For values of 0 to 255. In one step GCC would take the lanes one by one.
inline Bytes to_bytes(I32 values) {
  return __builtin_convertvector(__builtin_convertvector(values, Halves), Bytes);
}

// The first `count` lanes, the rest zero. Nothing beyond them is read.
inline F32 load_first(const float* from, int64_t count) {
  return F32{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
             count > 3 ? from[3] : 0};
}

inline Halves load_first(const uint16_t* from, int64_t count) {
  Halves halves{};
  for (int64_t lane = 0; lane < count; ++lane) halves[lane] = from[lane];
  return halves;
}

// Fills the vector's 16-byte parts from addresses `stride` apart.
inline U8 load_parts(const uint8_t* from, int64_t /*stride*/) { return load<U8>(from); }

// Adds to each lane the product of its two int16 in a with its two in b.
inline I32 dot_int16(I32 sum, I32 a, I32 b) {
#ifdef __SSE2__
  using I16 = Vector<int16_t>;
  return sum + __builtin_ia32_pmaddwd128(std::bit_cast<I16>(a), std::bit_cast<I16>(b));
#else
  return sum + (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
}

// The same for four uint8 in a and four int8 in b. Unless the set has one instruction for it, the
// sums of the first two products and of the last two must fit int16.
constexpr bool kHasDotInt8 = false;
inline I32 dot_int8(I32 sum, I32 a, I32 b) {
  const auto high_bytes = [](auto pairs) { return std::bit_cast<I32>(pairs >> 8); };
  const auto signed_high = [&](auto pairs) {
    return high_bytes(std::bit_cast<Vector<int16_t>>(pairs));
  };
  sum = dot_int16(sum, a & 0x00ff00ff, signed_high(std::bit_cast<U16>(b) << 8));
  return dot_int16(sum, high_bytes(std::bit_cast<U16>(a)), signed_high(b));
}

inline I32 count_bits(I32 words) {
  U32 bits = std::bit_cast<U32>(words);
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  bits = (bits + (bits >> 4)) & 0x0f0f0f0f;
  bits += bits >> 8;
  return std::bit_cast<I32>((bits + (bits >> 16)) & 0xff);
}

// table[index] in each byte, for indices of at most kLookupBits bits. May read a vector past the
// table's end.
constexpr int kLookupBits = 0;
U8 lookup(const uint8_t* table, U8 indices, int bits);

}  // namespace torchpq::portable
