// What l2norm and argmax share: they read each value once, and are bound by memory.
#pragma once

#include <array>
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

// Asks ahead for one line in eight, which sets the processor's own prefetcher going. In a pass
// this light, asking for every line is slower.
template <class T>
void lead_stream(const T* x, uint64_t i) {
  if (i % (8 * kCacheLine / sizeof(T)) == 0) stream_ahead(x + i);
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

// One result in each lane for up to kLanes rows, which so share the work of combining lanes. A row
// gives of_row(row), or of_vector(its values) if they fit one vector; they must then agree.
template <class T, class Combine, class OfVector, class OfRow>
F32 reduce_rows(const T* x, int64_t rows, int64_t width, Combine combine, const OfVector& of_vector,
                const OfRow& of_row) {
  if (rows == kLanes && width <= kLanes) {
    return reduce_each(
        [&](int64_t row) {
          stream_ahead(x + row * width);
          return of_vector(load_floats(x + row * width, width));
        },
        combine);
  }
  std::array<F32, kLanes> lanes;
  for (int64_t row = 0; row < kLanes; ++row)
    lanes[row] = row < rows ? of_row(x + row * width) : F32{};
  return reduce_each([&](int64_t row) { return lanes[row]; }, combine);
}

}  // namespace torchpq::TORCHPQ_SET
