// What l2norm and argmax share: they read each value once, and are bound by memory.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

// Longer rows are cut into pieces of this many values, however many threads there are.
constexpr int64_t kPieceWidth = 4096;

template <class Body>
void with_type_or_double(Floats x, const Body& body) {
  if (x.dtype == Dtype::kFloat64) {
    body(static_cast<const double*>(x.data));
  } else {
    with_type(x, body);
  }
}

// Calls finish(row, results) with of_piece(first value, count) of each piece of each row.
template <class OfPiece, class Finish>
void reduce_in_pieces(const CpuContext& context, int64_t rows, int64_t width,
                      const OfPiece& of_piece, const Finish& finish) {
  const int64_t pieces = ceil_div(width, kPieceWidth);
  std::vector<decltype(of_piece(0, 0))> results(rows * pieces);
  for_each_item(context, rows * pieces, kPieceWidth / 4, [&](int64_t item) {
    const int64_t first = item % pieces * kPieceWidth;
    results[item] = of_piece(item / pieces * width + first, std::min(kPieceWidth, width - first));
  });
  for_each_item(context, rows, kPieceWidth / 16,
                [&](int64_t row) { finish(row, std::span(&results[row * pieces], pieces)); });
}

constexpr int even_lane(int lane) { return 2 * lane; }
constexpr int odd_lane(int lane) { return 2 * lane + 1; }

// Lane i of the result combines all lanes of vector_of(first + i), for a few operations each.
template <int64_t count = kLanes, class VectorOf, class Combine>
[[gnu::always_inline]] inline auto reduce_each(const VectorOf& vector_of, Combine combine,
                                               int64_t first = 0) {
  if constexpr (count == 1) {
    return vector_of(first);
  } else {
    const auto a = reduce_each<count / 2>(vector_of, combine, first);
    const auto b = reduce_each<count / 2>(vector_of, combine, first + count / 2);
    return combine(shuffle<even_lane>(a, b), shuffle<odd_lane>(a, b));
  }
}

// The processor's own prefetching stops at each page.
inline void stream_ahead(const void* from) {
  __builtin_prefetch(static_cast<const char*>(from) + 2048);
}

}  // namespace torchpq::TORCHPQ_SET
