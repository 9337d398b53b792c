// Turns rows into lanes, sixteen bytes of each row at a time.
#pragma once

#include <array>

#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {

constexpr int64_t kPartBytes = 16;

// As an index into two vectors of T: interleaves one half of each 16-byte part of both.
template <class T, int half>
constexpr int interleaved(int lane) {
  constexpr int kPart = kPartBytes / sizeof(T);
  return lane % 2 * kLanesOf<Vector<T>> + lane / kPart * kPart + half * kPart / 2 +
         lane % kPart / 2;
}

// Vector i of the result holds element i of many rows. Its element j of part p comes from row
// first_row(j) + 4 * p.
template <class T, class FirstRow>
[[gnu::always_inline]] inline auto transpose(const uint8_t* rows, int64_t stride,
                                             FirstRow first_row) {
  constexpr int64_t kCount = kPartBytes / sizeof(T);
  std::array<Vector<T>, kCount> vectors;
  unrolled<kCount>([&](auto j) {
    vectors[j] = std::bit_cast<Vector<T>>(load_parts(rows + first_row(j) * stride, 4 * stride));
  });
  unrolled<std::countr_zero(uint64_t{kCount})>([&](auto /*round*/) {
    const auto before = vectors;
    unrolled<kCount / 2>([&](auto i) {
      vectors[2 * i] = shuffle<interleaved<T, 0>>(before[i], before[i + kCount / 2]);
      vectors[2 * i + 1] = shuffle<interleaved<T, 1>>(before[i], before[i + kCount / 2]);
    });
  });
  return vectors;
}

// Copies `count` 4-byte words of each of kLanes rows to vectors that lie `to_stride` apart. Reads
// each row, and writes, up to the next multiple of four words.
template <class V>
[[gnu::flatten]] void transpose_words(const void* rows, int64_t stride, int64_t count, V* to,
                                      int64_t to_stride) {
  for (int64_t word = 0; word < count; word += 4) {
    const auto vectors = transpose<int32_t>(static_cast<const uint8_t*>(rows) + 4 * word, stride,
                                            [](int64_t j) { return j; });
    unrolled<4>([&](auto i) { to[(word + i) * to_stride] = std::bit_cast<V>(vectors[i]); });
  }
}

// Copies 16 bytes of each of kVectorBytes rows to 16 vectors. Byte b of lane l is row
// b * kLanes + l, so that the rows come in order once each byte is widened to a lane.
// Not inlined: in a loop the compiler would hoist all its addresses, and spill them.
[[gnu::flatten, gnu::noinline]] inline void transpose_bytes(const uint8_t* rows, int64_t stride,
                                                            U8* to) {
  const auto vectors =
      transpose<uint8_t>(rows, stride, [](int64_t j) { return j % 4 * kLanes + j / 4; });
  unrolled<kPartBytes>([&](auto i) { to[i] = vectors[i]; });
}

}  // namespace torchpq::TORCHPQ_SET
