// Gives each tile a grid of its own. It reads rows by with_rows, as plain_scorer.h does.
#pragma once

#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

// The rows of a tile as floats, by their place in it.
class ReadRows {
 public:
  ReadRows(int64_t dim, int64_t rows) : stride_(round_up(dim, kLanes)), values_(rows * stride_) {}

  float* at(int64_t place) const { return &values_[place * stride_]; }

  template <class Body>
  friend void with_rows(const ReadRows& read, const Body& body) {
    body([values = read.at(0), stride = read.stride_](int64_t place) -> const float* {
      return values + place * stride;
    });
  }

 private:
  int64_t stride_;
  Buffer<float> values_;
};

// Of each channel, to the end of the last vector. NaN values do not count.
template <class RowAt>
void find_extremes(const RowAt& row_at, Rows rows, int64_t dim, float* low, float* high) {
  std::fill_n(low, round_up(dim, kLanes), kInfinity);
  std::fill_n(high, round_up(dim, kLanes), -kInfinity);
  for (const uint32_t row : rows) {
    const auto point = row_at(row);
    for_each_vector(dim, [&](int64_t i, auto lanes) {
      const F32 values = load_floats(point + i, lanes);
      store(low + i, lesser(values, load<F32>(low + i)));
      store(high + i, greater(values, load<F32>(high + i)));
    });
  }
}

inline Cycles plain_rounding_cycles(int64_t dim, double reading) {
  const auto vectors = static_cast<double>(ceil_div(dim, kLanes));
  return {.once = 5000, .per_row = reading + 15 + 12 * vectors, .per_query = 0, .per_pair = 0};
}

template <class Stored>
class PlainRounder final : public Rounder {
 public:
  PlainRounder(const Stored& stored, int64_t dim, Width width)
      : Rounder(round_up(dim, kLanes) * bytes_of(width)),
        stored_(stored),
        width_(width),
        box_(dim),
        low_(dim),
        high_(dim) {}

  Grid fill(Rows rows, WordTile& tile) override {
    Grid grid{};
    with_rows(stored_, [&](const auto& row_at) {
      find_extremes(row_at, rows, box_.dim, low_.data(), high_.data());
      box_.enclose(low_.data(), high_.data());
      grid = round(row_at, rows, tile);
    });
    return grid;
  }

 private:
  template <class RowAt>
  Grid round(const RowAt& row_at, Rows rows, WordTile& tile) {
    const int64_t dim = box_.dim;
    const Width width = width_;
    const float levels = levels_for(width, dim);
    const float scale = scale_for(box_.extent, levels);
    const float* centre = box_.centre.data();
    float worst = 0;
    set_rows(rows, tile, [&](uint32_t row, uint8_t* to) {
      const auto point = row_at(row);
      F32 errors{};
      for_each_vector(dim, [&](int64_t i, auto lanes) {
        const F32 values = (load_floats(point + i, lanes) - load<F32>(centre + i)) * scale;
        const F32 rounded = round_within(values, levels);
        errors = add_term<Metric::kL2>(errors, values, rounded);
        store_rounded(to + i * bytes_of(width), to_int(rounded), width);
      });
      // A row with a NaN is passed over: whatever its estimate, it is never returned.
      worst = greater(reduce(errors, plus), worst);
    });
    return {&box_, scale, std::sqrt(worst)};
  }

  const Stored& stored_;
  Width width_;
  Box box_;
  Buffer<float> low_;
  Buffer<float> high_;
};

}  // namespace torchpq::TORCHPQ_SET
