// Float32 queries, and the loop that scores them exactly against rows of any kind.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

struct FloatQueries {
  const float* values;     // (queries, dim)
  const float* centroids;  // (lists, dim), or null
  int dim;
  Metric metric;  // of the sums: kIp for the cosine
  bool is_cosine;

  FloatQueries(const float* values, const float* centroids, int64_t dim, Metric metric)
      : values(values),
        centroids(centroids),
        dim(narrow_size(dim, "the width of the rows")),
        metric(metric == Metric::kCosine ? Metric::kIp : metric),
        is_cosine(metric == Metric::kCosine) {}

  FloatQueries(const Search& args, int64_t dim)
      : FloatQueries(static_cast<const float*>(args.queries), args.lists.centroids, dim,
                     args.metric) {}

  // An l2 query loses each list's centroid. A flat search has one pair a query either way.
  bool vector_per_pair(const Lists& lists) const { return metric == Metric::kL2 || lists.flat(); }
  bool in_fours() const { return cuda::in_fours(values, dim) && cuda::in_fours(centroids, dim); }

  __device__ Query at(int64_t query, int list) const {
    return {values + query * dim, centroids ? centroids + int64_t{list} * dim : nullptr, metric};
  }

  __device__ Grade grade(float score) const {
    return grade_of_cost(metric == Metric::kIp ? -score : score);
  }
};

// Each lane's row's grade. The outer loop is over stretches of dimensions, so that the query and
// most of the addressing are worked out once for all rows: rows_of(part) returns a function from
// the lane that holds a row to this lane's share of its score.
template <class RowsOf>
__device__ Grade grade_rows(const FloatQueries& queries, int64_t query, int rows, int lanes,
                            bool fours, const RowsOf& rows_of) {
  return queries.grade(with_width(fours, [&](auto width) {
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < queries.dim; first += QueryPart<width>::stretch(lanes)) {
      const QueryPart<width> part(queries.values + query * queries.dim, first, queries.dim, lanes);
      const auto share = rows_of(part);
      total +=
          share_rows(rows, lanes, [&](int holder) { return sum_over_lanes(share(holder), lanes); });
    }
    return total;
  }));
}

inline int lanes_for_row(int dim, bool fours) {
  return power_of_two(ceil_div(dim, fours ? 16 : 4), 1, 8);
}

}  // namespace torchpq::cuda
