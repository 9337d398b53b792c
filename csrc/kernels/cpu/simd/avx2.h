// The operations of portable.h in AVX2.
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/types.h"

namespace torchpq::avx2 {

constexpr int kRegisters = 16;

template <class V>
__m256i raw(V vector) {
  return std::bit_cast<__m256i>(vector);
}

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline LaneSet at_most(F32 a, F32 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ)); }

inline I32 from_int8(Vector<int8_t, kLanes> bytes) {
  return std::bit_cast<I32>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(bytes))));
}

inline F32 from_float16(Halves halves) { return _mm256_cvtph_ps(std::bit_cast<__m128i>(halves)); }

inline Bytes to_bytes(I32 values) {
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(raw(values)),
                                         _mm256_extracti128_si256(raw(values), 1));
  return std::bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

inline F32 load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, raw(I32{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count)));
}

inline Halves load_first(const uint16_t* from, int64_t count) {
  const auto pairs = Vector<int32_t, 4>{0, 1, 2, 3} < static_cast<int32_t>(count / 2);
  const auto even = std::bit_cast<Halves>(
      _mm_maskload_ps(reinterpret_cast<const float*>(from), std::bit_cast<__m128i>(pairs)));
  if (count % 2 == 0) return even;
  const auto last = Halves{0, 1, 2, 3, 4, 5, 6, 7} == static_cast<uint16_t>(count - 1);
  return last ? Halves{} + from[count - 1] : even;
}

inline U8 load_parts(const uint8_t* from, int64_t stride) {
  return std::bit_cast<U8>(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

inline I32 dot_int16(I32 sum, I32 a, I32 b) {
  return sum + std::bit_cast<I32>(_mm256_madd_epi16(raw(a), raw(b)));
}

constexpr bool kHasDotInt8 = false;
inline I32 dot_int8(I32 sum, I32 a, I32 b) {
  return dot_int16(sum, std::bit_cast<I32>(_mm256_maddubs_epi16(raw(a), raw(b))), I32{} + 0x10001);
}

constexpr int kLookupBits = 4;
inline U8 lookup(const uint8_t* table, U8 indices, int /*bits*/) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return std::bit_cast<U8>(_mm256_shuffle_epi8(entries, raw(indices)));
}

inline I32 count_bits(I32 words) {
  static constexpr uint8_t kNibbleBits[] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  const U8 bytes = lookup(kNibbleBits, std::bit_cast<U8>(words) & 15, 4) +
                   lookup(kNibbleBits, std::bit_cast<U8>(words >> 4) & 15, 4);
  const __m256i pairs = _mm256_maddubs_epi16(raw(bytes), _mm256_set1_epi8(1));
  return std::bit_cast<I32>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace torchpq::avx2
