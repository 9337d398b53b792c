// The nearest codeword of sub-vectors that lie one to a lane.
#pragma once

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"

namespace torchpq::TORCHPQ_SET {

// Vectors of rows that are matched with a codeword at once.
constexpr int64_t kRowVectors = kRegisters / 8;

// Value i of the sub-vectors in vector v is data[v * stride + i].
struct Columns {
  const F32* data;
  int64_t stride;

  F32 at(int64_t vector, int64_t i) const { return data[vector * stride + i]; }
  Columns from(int64_t vector) const { return {data + vector * stride, stride}; }
};

// By exact float32 distances, for `count` vectors of rows.
template <int64_t count>
[[gnu::flatten]] void nearest_exactly(const Codebook& book, int64_t sub, Columns x, I32* labels) {
  with_constant<1, 2, 4>(book.dsub, [&](auto dsub) {
    // As unsigned integers, distances keep their order and every NaN comes after infinity.
    U32 least[count];
    I32 best[count] = {};
    unrolled<count>([&](auto v) { least[v] = std::bit_cast<U32>(splat(kInfinity)) + 1; });
    const float* word = book.data + sub * book.ksub * dsub;
    for (int32_t code = 0; code < book.ksub; ++code, word += dsub) {
      F32 sums[count];
      unrolled<count>([&](auto v) { sums[v] = (x.at(v, 0) - word[0]) * (x.at(v, 0) - word[0]); });
      for (int64_t i = 1; i < dsub; ++i) {
        unrolled<count>(
            [&](auto v) { sums[v] = add_term<Metric::kL2>(sums[v], x.at(v, i), splat(word[i])); });
      }
      unrolled<count>([&](auto v) {
        const U32 distances = std::bit_cast<U32>(sums[v]);
        best[v] = distances < least[v] ? splat(code) : best[v];
        least[v] = lesser(distances, least[v]);
      });
    }
    unrolled<count>([&](auto v) { labels[v] = best[v]; });
  });
}

// Turns kLanes codewords that lie end to end into a vector for each of their `dsub` values.
template <int64_t dsub>
[[gnu::always_inline]] inline std::array<F32, dsub> across_lanes(const float* words) {
  std::array<F32, dsub> values;
  unrolled<dsub>([&](auto i) { values[i] = load<F32>(words + i * kLanes); });
  unrolled<std::countr_zero(uint64_t{dsub})>([&](auto /*round*/) {
    const std::array<F32, dsub> before = values;
    unrolled<dsub / 2>([&](auto i) {
      values[i] = shuffle<even_lane>(before[2 * i], before[2 * i + 1]);
      values[dsub / 2 + i] = shuffle<odd_lane>(before[2 * i], before[2 * i + 1]);
    });
  });
  return values;
}

// As nearest_exactly, to the bit, for one row: here the codewords lie one to a lane. `dsub` is a
// power of two, and the codewords fill whole vectors.
template <int64_t dsub>
[[gnu::flatten]] int32_t nearest_to_one(const Codebook& book, int64_t sub, const float* x) {
  U32 least = std::bit_cast<U32>(splat(kInfinity)) + 1;
  I32 best{};
  I32 codes = std::bit_cast<I32>(lane_numbers());
  for (int64_t first = 0; first < book.ksub; first += kLanes, codes += int32_t{kLanes}) {
    const auto words = across_lanes<dsub>(book.data + (sub * book.ksub + first) * dsub);
    F32 sum = (x[0] - words[0]) * (x[0] - words[0]);
    unrolled<dsub - 1>(
        [&](auto i) { sum = add_term<Metric::kL2>(sum, splat(x[i + 1]), words[i + 1]); });
    const U32 distances = std::bit_cast<U32>(sum);
    best = distances < least ? codes : best;
    least = lesser(distances, least);
  }
  return reduce(least == reduce(least, lesser) ? best : splat(INT32_MAX), lesser);
}

}  // namespace torchpq::TORCHPQ_SET
