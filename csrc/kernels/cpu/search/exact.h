// The exact float32 score, which alone decides a search of vectors, and the method that uses
// nothing else.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/search/sieve.h"

namespace torchpq::TORCHPQ_SET {

// What rows are scored against.
struct Target {
  Metric metric;
  const float* query;
  const float* centroid;               // for the cosine alone, which adds it to each row
  std::optional<uint32_t> asker = {};  // as Leaders counts; none where rows are measured, by l2
};

template <class Body>
void with_any_metric(Metric metric, const Body& body) {
  if (metric == Metric::kCosine) {
    body(std::integral_constant<Metric, Metric::kCosine>{});
  } else {
    with_metric(metric, body);
  }
}

// As scores_of, for any metric.
template <Metric metric, class Row, size_t count>
[[gnu::always_inline]] inline auto scores_for(Target target, std::array<Row, count> rows,
                                              int64_t dim) {
  if constexpr (metric != Metric::kCosine) {
    return scores_of<metric>(target.query, rows, dim);
  } else {
    std::array<F32, count> products{};
    std::array<F32, count> squares{};
    for_each_vector(dim, [&](int64_t i, auto lanes) {
      const F32 query = load_floats(target.query + i, lanes);
      const F32 centroid = load_floats(target.centroid + i, lanes);
      unrolled<count>([&](auto row) {
        const F32 values = centroid + load_floats(rows[row] + i, lanes);
        products[row] = multiply_add(query, values, products[row]);
        squares[row] = multiply_add(values, values, squares[row]);
      });
    });
    std::array<float, count> scores;
    unrolled<count>([&](auto row) {
      const float product = reduce(products[row], plus);
      const float square = reduce(squares[row], plus);
      // A query with a NaN finds no row, not even a zero one.
      scores[row] = square == 0 ? product * 0 : product / std::sqrt(square);
    });
    return scores;
  }
}

// One thread's means of scoring rows.
class Scorer {
 public:
  virtual ~Scorer() = default;

  // Says that the rows to come lie in a new tile, which so many queries share. For speed only.
  virtual void start_tile(int64_t /*queries*/) {}

  // A row's bits must depend on nothing but the row and the query.
  virtual void score(Target target, Rows rows, float* scores) = 0;

  // Writes the row's values, and may write zeros to the end of their last vector.
  virtual void read(uint32_t row, float* to) const = 0;

  // For a scorer whose read() adds an offset to each row, which its score() keeps apart: the
  // largest magnitude in the offsets of these rows.
  virtual float largest_offset(Rows /*rows*/) const { return 0; }
};

// The rows being searched, without the centroids of their lists.
class Vectors {
 public:
  virtual ~Vectors() = default;

  // The time that getting a row ready to score takes, once for all the queries of its tile.
  virtual double cycles_per_row() const = 0;
  virtual std::unique_ptr<Scorer> scorer() const = 0;
};

inline double cycles_per_score(int64_t dim) {
  return static_cast<double>(10 + 2 * ceil_div(dim, kLanes));
}

struct VectorSearch {
  VectorSearch(const Search& args, int64_t dim, int64_t query_stride)
      : queries(static_cast<const float*>(args.queries)),
        query_stride(query_stride),
        dim(dim),
        metric(args.metric),
        centroids(args.lists.centroids),
        centroid_stride(dim),
        origin(metric == Metric::kCosine && centroids == nullptr ? dim : 0) {}

  const float* query(int64_t index) const { return queries + index * query_stride; }

  // One centroid for all lists.
  void set_centre(const float* centre) {
    centroids = centre;
    centroid_stride = 0;
  }

  // Null if rows have none, except for the cosine.
  const float* centroid(int64_t list) const {
    if (centroids != nullptr) return centroids + list * centroid_stride;
    return origin.empty() ? nullptr : origin.data();
  }

  // A query whose l2 score with a row is the squared length in the row's cosine.
  void negate_centroid(int64_t list, float* to) const {
    std::transform(centroid(list), centroid(list) + dim, to, std::negate{});
  }

  const float* queries;
  int64_t query_stride;
  int64_t dim;
  Metric metric;
  const float* centroids;  // (lists, dim), or null
  int64_t centroid_stride;
  std::vector<float> origin;
};

// No row that costs more can enter the query's best k. NaN if any can.
inline double cost_of_bar(const Leaders& leaders, int64_t query) {
  static_assert(key_cost(kNoKey) == UINT32_MAX, "which are the ordered bits of a NaN");
  return from_ordered_bits(key_cost(leaders.bar(query)));
}

// Infinite for NaN.
inline float rounded_up(double limit) {
  const double above = limit + std::abs(limit) * 0x1p-22 + 0x1p-126;
  return above < 0x1p127 ? static_cast<float>(std::max(above, -0x1p127)) : kInfinity;
}

// One query as the rows of one list see it.
class ListQuery {
 public:
  ListQuery(const VectorSearch& search, Scorer& scorer)
      : search_(search), scorer_(scorer), vector_(search.dim) {}

  // `query` counts from `first_query`, as Leaders does.
  void set(int64_t list, int64_t first_query, uint32_t query);
  void set(const Scan& scan, uint32_t query) { set(scan.list, scan.first_query, query); }

  // For l2, less the centroid. Zero to the end of the last vector.
  const float* vector() const { return vector_.data(); }

  // No row can enter the query's best k if its cost against vector(), in real arithmetic, is above
  // this. For ip, `magnitude` must be at least the sum of the magnitudes of any row's terms. NaN
  // where nothing can be said.
  double ceiling(const Leaders& leaders, double magnitude) const;

  // For ip and the cosine, with `magnitude` as above: a row's float32 product with the query, which
  // takes in the centroid, exceeds its real product with vector() by at most this. Or NaN.
  double allowance(double magnitude) const;

  // For ip, with the centroid's product.
  void score(Rows rows, float* scores) const;

  // Scores rows and offers them. Returns how many were scored in vain.
  int64_t settle(Rows rows, Leaders& leaders) const;

  // Settles the rows of a tile whose estimates are not above limit(), which may be NaN.
  template <class Limit>
  int64_t settle(Rows tile, const Estimates& estimates, Leaders& leaders,
                 const Limit& limit) const {
    int64_t wasted = 0;
    const auto as_float = [&] { return rounded_up(limit()); };
    sieve(estimates, std::ssize(tile), leaders, as_float, [&](std::span<uint32_t> places) {
      for (uint32_t& place : places) place = tile[place];
      if (leaders.is_picky()) places = leaders.tests()->passing(query_, places);
      wasted += settle(places, leaders);
    });
    return wasted;
  }

  // The same for estimates that are at most the costs themselves.
  int64_t settle(Rows tile, const Estimates& estimates, Leaders& leaders) const {
    return settle(tile, estimates, leaders, [&] { return cost_of_bar(leaders, query_); });
  }

 private:
  const VectorSearch& search_;
  Scorer& scorer_;
  Buffer<float> vector_;
  const float* centroid_ = nullptr;
  uint32_t query_ = 0;
  float base_ = 0;            // for ip, the product with the centroid
  double centroid_term_ = 0;  // what the centroid brings to allowance()
};

// Bounds the relative rounding error of a float32 sum over `dim` terms, in any order, twice over.
// Holds up to kMaxBoundedDim, beyond which only ExactMethod serves.
inline double sum_error(int64_t dim) { return static_cast<double>(dim + 16) * 0x1p-23 * 1.01; }
constexpr int64_t kMaxBoundedDim = 1 << 15;

// Bounds what such a sum loses to underflow.
inline double underflow_error(int64_t dim) { return static_cast<double>(dim + 1) * 0x1p-124; }

// The sum of |a[i] * b[i]|, where `a` is zero to the end of its last vector.
float weighted_magnitude(const float* a, const float* b, int64_t dim);

class ExactMethod final : public Method {
 public:
  ExactMethod(const VectorSearch& search, const Vectors& vectors)
      : search_(search), vectors_(vectors) {}
  const char* name() const override { return "exact"; }
  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

 private:
  const VectorSearch& search_;
  const Vectors& vectors_;
};

}  // namespace torchpq::TORCHPQ_SET
