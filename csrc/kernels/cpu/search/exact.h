// The exact float32 score, which alone decides a search of vectors, and the method that uses
// nothing else.
#pragma once

#include "kernels/cpu/floats.h"
#include "kernels/cpu/search/sieve.h"

namespace torchpq::TORCHPQ_SET {

// One thread's means of scoring rows.
class Scorer {
 public:
  virtual ~Scorer() = default;

  // Says that the rows to come lie in a new tile, which so many queries share. For speed only.
  virtual void start_tile(int64_t /*queries*/) {}

  // A row's bits must depend on nothing but the row and the query.
  virtual void score(Metric metric, const float* query, Rows rows, float* scores) = 0;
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
  VectorSearch(const Search& args, const Vectors& vectors, int64_t dim, int64_t query_stride)
      : queries(static_cast<const float*>(args.queries)),
        query_stride(query_stride),
        dim(dim),
        metric(args.metric),
        centroids(args.lists.centroids),
        vectors(vectors) {}

  const float* queries;
  int64_t query_stride;
  int64_t dim;
  Metric metric;
  const float* centroids;  // (lists, dim), or null
  const Vectors& vectors;
};

// One query as the rows of one list see it.
class ListQuery {
 public:
  ListQuery(const VectorSearch& search, Scorer& scorer)
      : search_(search), scorer_(scorer), vector_(search.dim) {}

  void set(const Scan& scan, uint32_t query);

  // For l2, less the centroid. Zero to the end of the last vector.
  const float* vector() const { return vector_.data(); }

  // No row can enter the query's best k if its cost against vector(), in real arithmetic, is above
  // this. For ip, `magnitude` must be at least the sum of the magnitudes of any row's terms. NaN
  // where nothing can be said.
  double ceiling(const Leaders& leaders, double magnitude) const;

  // Scores rows and offers them. Returns how many turned out worse than the query's bar.
  int64_t settle(Rows rows, Leaders& leaders) const;

  // Settles the rows of a tile whose estimates are not above limit(), which may be NaN.
  template <class Limit>
  int64_t settle(Rows tile, const Estimates& estimates, Leaders& leaders,
                 const Limit& limit) const {
    int64_t wasted = 0;
    const auto rounded_up = [&] {
      const double exact = limit();
      const double above = exact + std::abs(exact) * 0x1p-22 + 0x1p-126;
      return above < 0x1p127 ? static_cast<float>(std::max(above, -0x1p127)) : kInfinity;
    };
    sieve(estimates, std::ssize(tile), leaders.k(), rounded_up, [&](std::span<uint32_t> places) {
      for (uint32_t& place : places) place = tile[place];
      wasted += settle(places, leaders);
    });
    return wasted;
  }

 private:
  const VectorSearch& search_;
  Scorer& scorer_;
  Buffer<float> vector_;
  uint32_t query_ = 0;
  float base_ = 0;  // for ip, the product with the centroid
};

// Bounds the relative rounding error of a float32 sum over `dim` terms, in any order, twice over.
// Holds up to kMaxBoundedDim, beyond which only ExactMethod serves.
inline double sum_error(int64_t dim) { return static_cast<double>(dim + 16) * 0x1p-23 * 1.01; }
constexpr int64_t kMaxBoundedDim = 1 << 15;

// The sum of |a[i]| * b[i] over two arrays that are zero to the end of their last vector.
float weighted_magnitude(const float* a, const float* b, int64_t dim);

class ExactMethod final : public Method {
 public:
  explicit ExactMethod(const VectorSearch& search) : search_(search) {}
  const char* name() const override { return "exact"; }
  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

 private:
  const VectorSearch& search_;
};

}  // namespace torchpq::TORCHPQ_SET
