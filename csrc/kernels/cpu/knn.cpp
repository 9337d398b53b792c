#include "kernels/cpu/knn.h"

#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Gives each tile a grid of its own.
class PlainRounder final : public Rounder {
 public:
  PlainRounder(Floats points, int64_t dim, Width width)
      : points_(points),
        width_(width),
        padded_(round_up(dim, kLanes)),
        stride_(round_up(padded_ * bytes_of(width), kPartBytes)),
        box_(dim),
        low_(dim),
        high_(dim),
        block_(kBlockRows * stride_) {
    std::fill_n(block_.data(), kBlockRows * stride_, 0);
  }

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
    std::fill_n(low, padded_, kInfinity);
    std::fill_n(high, padded_, -kInfinity);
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
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      for (int64_t place = first; place < std::min(first + kBlockRows, std::ssize(rows)); ++place) {
        const T* point = points + rows[place] * dim;
        uint8_t* to = &block_[(place - first) * stride_];
        F32 errors{};
        for_each_vector(dim, [&](int64_t i, auto lanes) {
          const F32 values = (load_floats(point + i, lanes) - load<F32>(centre + i)) * scale;
          const F32 rounded = round_within(values, levels);
          errors = add_term<Metric::kL2>(errors, values, rounded);
          store_rounded(to + i * bytes_of(width), to_int(rounded), width);
        });
        // A row with a NaN is passed over: whatever its estimate, it is never returned.
        worst = greater(reduce(errors, plus), worst);
      }
      tile.set_block(first, block_.data(), stride_);
    }
    return {&box_, scale, std::sqrt(worst)};
  }

  Floats points_;
  Width width_;
  int64_t padded_;
  int64_t stride_;
  Box box_;
  Buffer<float> low_;
  Buffer<float> high_;
  Buffer<uint8_t> block_;  // (kBlockRows, stride)
};

class PlainScorer final : public Scorer {
 public:
  PlainScorer(Floats points, int64_t dim) : points_(points), dim_(dim) {}

  void score(Metric metric, const float* query, Rows rows, float* scores) override {
    with_metric(metric, [&](auto known_metric) {
      with_type(points_, [&, dim = dim_](const auto* points) {
        for (const uint32_t row : rows) {
          *scores++ = score_of<known_metric()>(query, points + row * dim, dim);
        }
      });
    });
  }

 private:
  Floats points_;
  int64_t dim_;
};

class PlainPoints final : public RoundablePoints {
 public:
  PlainPoints(Floats points, int64_t dim) : points_(points), dim_(dim) {}

  double cycles_per_row() const override { return static_cast<double>(dim_) / 8; }

  std::unique_ptr<Scorer> scorer() const override {
    return std::make_unique<PlainScorer>(points_, dim_);
  }

  Cycles rounding_cycles() const override {
    const auto vectors = static_cast<double>(ceil_div(dim_, kLanes));
    return {.once = 5000,
            .per_row = cycles_per_row() + 15 + 12 * vectors,
            .per_query = 0,
            .per_pair = 0};
  }

  std::unique_ptr<Rounder> rounder(Width width) const override {
    return std::make_unique<PlainRounder>(points_, dim_, width);
  }

 private:
  Floats points_;
  int64_t dim_;
};

}  // namespace

void strided_knn(const CpuContext& context, const Knn& args, int64_t query_stride) {
  PlainPoints points(args.points, args.dim);
  const VectorSearch vectors{args.queries, query_stride, args.dim, args.metric, nullptr, points};
  ExactMethod exact(vectors);
  ProductMethod product(vectors, points);
  search(context, args.top, all_rows(args.top.rows), std::array<Method*, 2>{&exact, &product},
         args.metric);
}

void knn(const CpuContext& context, const Knn& args) { strided_knn(context, args, args.dim); }

}  // namespace torchpq::TORCHPQ_SET
