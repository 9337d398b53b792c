// The operations of portable.h in AVX-512 with VNNI, VBMI and VPOPCNTDQ (Ice Lake, Zen 4).
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/types.h"

namespace torchpq::avx512 {

constexpr int kRegisters = 32;

template <class V>
__m512i raw(V vector) {
  return std::bit_cast<__m512i>(vector);
}

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline LaneSet at_most(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }

inline I32 from_int8(Vector<int8_t, kLanes> bytes) {
  return std::bit_cast<I32>(_mm512_maskz_cvtepi8_epi32(kAllLanes, std::bit_cast<__m128i>(bytes)));
}

inline F32 from_float16(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, std::bit_cast<__m256i>(halves));
}

inline Bytes to_bytes(I32 values) { return __builtin_convertvector(values, Bytes); }

inline F32 load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(_bzhi_u32(kAllLanes, count), from);
}

inline Halves load_first(const uint16_t* from, int64_t count) {
  return std::bit_cast<Halves>(_mm256_maskz_loadu_epi16(_bzhi_u32(kAllLanes, count), from));
}

inline U8 load_parts(const uint8_t* from, int64_t stride) {
  __m512i parts = _mm512_castsi128_si512(load<__m128i>(from));
  parts = _mm512_inserti32x4(parts, load<__m128i>(from + stride), 1);
  parts = _mm512_inserti32x4(parts, load<__m128i>(from + 2 * stride), 2);
  return std::bit_cast<U8>(_mm512_inserti32x4(parts, load<__m128i>(from + 3 * stride), 3));
}

// In assembly, because GCC copies each accumulator around the intrinsics and then spills them.
inline I32 dot_int16(I32 sum, I32 a, I32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

constexpr bool kHasDotInt8 = true;
inline I32 dot_int8(I32 sum, I32 a, I32 b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline I32 count_bits(I32 words) { return std::bit_cast<I32>(_mm512_popcnt_epi32(raw(words))); }

constexpr int kLookupBits = 8;
inline U8 lookup(const uint8_t* table, U8 indices, int bits) {
  const __m512i at = raw(indices);
  const auto among_128 = [at](const uint8_t* entries) {
    return _mm512_permutex2var_epi8(load<__m512i>(entries), at, load<__m512i>(entries + 64));
  };
  if (bits <= 6)
    return std::bit_cast<U8>(_mm512_maskz_permutexvar_epi8(-1, at, load<__m512i>(table)));
  if (bits == 7) return std::bit_cast<U8>(among_128(table));
  return std::bit_cast<U8>(
      _mm512_mask_blend_epi8(_mm512_movepi8_mask(at), among_128(table), among_128(table + 128)));
}

// These three replace the general loops of vector.h.
template <class V>
V gather_lanes(const V* from, U32 places) {
  return std::bit_cast<V>(_mm512_mask_i32gather_epi32(__m512i{}, kAllLanes, raw(places), from, 4));
}

inline uint32_t* append_lanes(uint32_t* to, U32 values, LaneSet lanes) {
  // Merging into `values`: Zen 4 makes the zeroing form wait for its destination.
  store(to, _mm512_mask_compress_epi32(raw(values), lanes, raw(values)));
  return to + std::popcount(lanes);
}

inline int64_t part_lanes(U64 values, uint64_t pivot, uint64_t* low, uint64_t* high) {
  const __mmask8 lows = _mm512_cmple_epu64_mask(raw(values), raw(pivot - U64{}));
  store(low, _mm512_mask_compress_epi64(raw(values), lows, raw(values)));
  store(high, _mm512_mask_compress_epi64(raw(values), _knot_mask8(lows), raw(values)));
  return std::popcount(uint32_t{lows});
}

}  // namespace torchpq::avx512
