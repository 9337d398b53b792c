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

}  // namespace torchpq::TORCHPQ_SET
