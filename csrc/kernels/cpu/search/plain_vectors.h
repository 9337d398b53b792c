// The search of any rows that can be read as floats with no table. with_rows(stored, body) must
// call body(row_at), where row_at(row) is something that load_floats takes.
#pragma once

#include "kernels/cpu/search/plain_scorer.h"
#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {

// Gives each tile a grid of its own.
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
      enclose(row_at, rows);
      grid = round(row_at, rows, tile);
    });
    return grid;
  }

 private:
  template <class RowAt>
  void enclose(const RowAt& row_at, Rows rows) {
    const int64_t dim = box_.dim;
    float* low = low_.data();
    float* high = high_.data();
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
    box_.enclose(low, high);
  }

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

template <class Stored>
class PlainVectors final : public RoundableVectors {
 public:
  PlainVectors(const Stored& stored, int64_t dim) : stored_(stored), dim_(dim) {}

  double cycles_per_row() const override { return static_cast<double>(dim_) / 8; }

  std::unique_ptr<Scorer> scorer() const override {
    return std::make_unique<PlainScorer<Stored>>(stored_, dim_);
  }

  Cycles rounding_cycles() const override {
    const auto vectors = static_cast<double>(ceil_div(dim_, kLanes));
    return {.once = 5000,
            .per_row = cycles_per_row() + 15 + 12 * vectors,
            .per_query = 0,
            .per_pair = 0};
  }

  std::unique_ptr<Rounder> rounder(Width width) const override {
    return std::make_unique<PlainRounder<Stored>>(stored_, dim_, width);
  }

 private:
  const Stored& stored_;
  int64_t dim_;
};

template <class Stored>
void search_plainly(const CpuContext& context, const Search& args, const VectorSearch& search,
                    const Stored& stored, RowMemory memory) {
  PlainVectors<Stored> vectors(stored, search.dim);
  ExactMethod exact(search, vectors);
  ProductMethod product(search, vectors);
  drive(context, args, memory, std::array<Method*, 2>{&exact, &product});
}

}  // namespace torchpq::TORCHPQ_SET
