// Exact scorers for float rows. problem.cuh describes the interface.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/scoring.cuh"
#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

struct FloatQueries {
  const float* values;     // (queries, dim)
  const float* centroids;  // (lists, dim), or null
  int dim;
  Metric metric;

  bool in_fours() const { return cuda::in_fours(values, dim) && cuda::in_fours(centroids, dim); }

  __device__ Query at(int64_t query, int64_t list) const {
    return {values + query * dim, centroids ? centroids + list * dim : nullptr, metric};
  }
};

template <class T>
struct PointScorer : StatelessScorer {
  FloatQueries queries;
  const T* points;
  int lanes;
  bool fours;

  PointScorer(const FloatQueries& queries, const T* points)
      : queries(queries),
        points(points),
        lanes(lanes_for_row(queries.dim)),
        fours(queries.in_fours() && in_fours(points, queries.dim)) {}

  __device__ Grade grade(int64_t query, int64_t list, int64_t row) const {
    const int dim = queries.dim;
    return grade_of_score(queries.at(query, list).score(points + row * dim, 0, dim, lanes, fours),
                          queries.metric);
  }
};

// Gathers each row's codewords from the codebook: for scattered rows, and for tables that do not
// fit.
struct CodewordScorer : StatelessScorer {
  FloatQueries queries;
  const float* codebook;
  Codes codes;
  int dsub;
  Divider by_dsub;
  int lanes;
  bool fours;

  CodewordScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries),
        codebook(book.data),
        codes(codes),
        dsub(static_cast<int>(book.dsub)),
        by_dsub(dsub),
        lanes(lanes_for_row(queries.dim)),
        fours(queries.in_fours() && in_fours(book.data, dsub)) {}

  __device__ void open() { codes.open(); }

  __device__ Grade grade(int64_t query, int64_t list, int64_t row) const {
    const Query own = queries.at(query, list);
    const float sum = fours ? partial_score<4>(own, row) : partial_score<1>(own, row);
    return grade_of_score(sum_over_lanes(sum, lanes), queries.metric);
  }

 private:
  // A gather waits for its code, so a lane keeps several of each in flight.
  template <int kWidth>
  __device__ float partial_score(const Query& query, int64_t row) const {
    constexpr int kTogether = 4;
    const int stride = kWidth * lanes;
    float sum = 0;
    for (int first = kWidth * (threadIdx.x & (lanes - 1)); first < queries.dim;
         first += kTogether * stride) {
      const float* sources[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int dim = min(first + i * stride, queries.dim - kWidth), sub = by_dsub.divide(dim);
        sources[i] =
            codebook + ((int64_t{sub} << codes.bits) + codes.at(row, sub) - sub) * dsub + dim;
      }
      std::conditional_t<kWidth == 4, Four<float>, float> values[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if constexpr (kWidth == 4)
          values[i] = load_four(sources[i]);
        else
          values[i] = *sources[i];
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int dim = first + i * stride;
        if (dim >= queries.dim) break;
        if constexpr (kWidth == 4)
          sum = query.add_four(sum, dim, values[i]);
        else
          sum = query.add_one(sum, dim, values[i]);
      }
    }
    return sum;
  }
};

// Looks codes up in an ADC table in shared memory. For l2 each list has its own table; for ip the
// lists share one, and the centroid's product is added.
struct TableScorer {
  static constexpr int lanes = 1;

  FloatQueries queries;
  TableBuilder builder;
  Codes codes;
  float centroid_score = 0;

  TableScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries), builder(book, queries.values, queries.centroids), codes(codes) {}

  __host__ __device__ int shared_bytes() const {
    return round_up<int>(builder.entries * sizeof(float), 16);
  }

  __device__ void open() { codes.open(); }

  __device__ void enter(int64_t query, int64_t list, bool new_query) {
    Query own = queries.at(query, list);
    if (queries.metric == Metric::kIp && own.centroid) {
      const float* centroid = own.centroid;
      own.centroid = nullptr;
      centroid_score = own.score(centroid, 0, queries.dim, kWarp, builder.fours);
      if (!new_query) return;
    }
    builder.build(own, 0, builder.entries, dynamic_shared<float>());
    __syncthreads();
  }

  __device__ Grade grade(int64_t, int64_t, int64_t row) const {
    const float sum =
        codes.sum_of_entries(row, [](int entry) { return dynamic_shared<float>()[entry]; });
    return grade_of_score(centroid_score + sum, queries.metric);
  }
};

}  // namespace torchpq::cuda
