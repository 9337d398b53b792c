// Rows that are stored as they are.
#include "kernels/cpu/rows/points.h"

#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Gives each tile a grid of its own.
class PlainRounder final : public Rounder {
 public:
  PlainRounder(Points points, Width width)
      : Rounder(round_up(points.dim, kLanes) * bytes_of(width)),
        points_(points.values),
        width_(width),
        box_(points.dim),
        low_(points.dim),
        high_(points.dim) {}

  Grid fill(Rows rows, WordTile& tile) override {
    Grid grid{};
    with_type(points_, [&](const auto* points) {
      enclose(points, rows);
      grid = round(points, rows, tile);
    });
    return grid;
  }

 private:
  template <class T>
  void enclose(const T* points, Rows rows) {
    const int64_t dim = box_.dim;
    float* low = low_.data();
    float* high = high_.data();
    std::fill_n(low, round_up(dim, kLanes), kInfinity);
    std::fill_n(high, round_up(dim, kLanes), -kInfinity);
    for (const uint32_t row : rows) {
      for_each_vector(dim, [&](int64_t i, auto lanes) {
        const F32 values = load_floats(points + row * dim + i, lanes);
        store(low + i, lesser(values, load<F32>(low + i)));
        store(high + i, greater(values, load<F32>(high + i)));
      });
    }
    box_.enclose(low, high);
  }

  template <class T>
  Grid round(const T* points, Rows rows, WordTile& tile) {
    const int64_t dim = box_.dim;
    const Width width = width_;
    const float levels = levels_for(width, dim);
    const float scale = scale_for(box_.extent, levels);
    const float* centre = box_.centre.data();
    float worst = 0;
    set_rows(rows, tile, [&](uint32_t row, uint8_t* to) {
      const T* point = points + row * dim;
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

  Floats points_;
  Width width_;
  Box box_;
  Buffer<float> low_;
  Buffer<float> high_;
};

class PlainScorer final : public Scorer {
 public:
  explicit PlainScorer(Points points) : points_(points) {}

  void score(Metric metric, const float* query, Rows rows, float* scores) override {
    with_metric(metric, [&](auto known_metric) {
      with_type(points_.values, [&, dim = points_.dim](const auto* points) {
        for (const uint32_t row : rows) {
          *scores++ = score_of<known_metric()>(query, points + row * dim, dim);
        }
      });
    });
  }

 private:
  Points points_;
};

class PlainVectors final : public RoundableVectors {
 public:
  explicit PlainVectors(Points points) : points_(points) {}

  double cycles_per_row() const override { return static_cast<double>(points_.dim) / 8; }

  std::unique_ptr<Scorer> scorer() const override { return std::make_unique<PlainScorer>(points_); }

  Cycles rounding_cycles() const override {
    const auto vectors = static_cast<double>(ceil_div(points_.dim, kLanes));
    return {.once = 5000,
            .per_row = cycles_per_row() + 15 + 12 * vectors,
            .per_query = 0,
            .per_pair = 0};
  }

  std::unique_ptr<Rounder> rounder(Width width) const override {
    return std::make_unique<PlainRounder>(points_, width);
  }

 private:
  Points points_;
};

}  // namespace

void search_strided(const CpuContext& context, const Search& args, const Points& rows,
                    int64_t query_stride) {
  PlainVectors vectors(rows);
  const VectorSearch search(args, vectors, rows.dim, query_stride);
  ExactMethod exact(search);
  ProductMethod product(search, vectors);
  drive(context, args, std::array<Method*, 2>{&exact, &product});
}

void search(const CpuContext& context, const Search& args, const Points& rows) {
  search_strided(context, args, rows, rows.dim);
}

}  // namespace torchpq::TORCHPQ_SET
