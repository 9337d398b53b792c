// Exact scorers for float rows. problem.cuh describes the interface.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/search/problem.cuh"
#include "kernels/cuda/tables.cuh"

namespace torchpq::cuda {

struct FloatQueries {
  const float* values;     // (queries, dim)
  const float* centroids;  // (lists, dim), or null
  int dim;
  Metric metric;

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

template <class T>
struct PointScorer : Scorer {
  FloatQueries queries;
  const T* points;
  bool fours;
  int lanes;

  PointScorer(const FloatQueries& queries, const T* points)
      : queries(queries),
        points(points),
        fours(queries.in_fours() && in_fours(points, queries.dim)),
        lanes(lanes_for_row(queries.dim, fours)) {}

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    return grade_rows(queries, query, rows, lanes, fours, [&](const auto& part) {
      return [&](int holder) {
        const T* point = points + uint64_t{__shfl_sync(kAllLanes, row, holder)} *
                                      static_cast<uint32_t>(queries.dim);
        return part.score(nullptr, queries.metric,
                          [&](int i) { return point + static_cast<uint32_t>(part.dims[i]); });
      };
    });
  }
};

// Gathers each row's codewords from the codebook: for scattered rows, and for tables that do not
// fit.
struct CodewordScorer : Scorer {
  static constexpr int kResidentBlocks = 1;

  FloatQueries queries;
  const float* codebook;
  Codes codes;
  uint32_t dsub;
  Divider by_dsub;
  bool fours;
  int lanes;

  CodewordScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries),
        codebook(book.data),
        codes(codes),
        dsub(static_cast<uint32_t>(book.dsub)),
        by_dsub(dsub),
        fours(queries.in_fours() && in_fours(book.data, dsub)),
        lanes(lanes_for_row(queries.dim, fours)) {}

  __device__ void open() { codes.open(); }

  __device__ Grade grade(int64_t query, int list, uint32_t row, int rows) const {
    constexpr int kPieces = QueryPart<1>::kPieces;
    prefetch_line(codes.data + int64_t{row} * codes.bytes);
    return grade_rows(queries, query, rows, lanes, fours, [&](const auto& part) {
      uint32_t subs[kPieces];
      const float* in_first_codeword[kPieces];
      for (int i = 0; i < kPieces; ++i) {
        subs[i] = by_dsub.divide(part.dims[i]);
        in_first_codeword[i] =
            codebook + (uint64_t{subs[i] * dsub} << codes.bits) + (part.dims[i] - subs[i] * dsub);
      }
      return [=, this, &part](int holder) {
        const uint32_t own = __shfl_sync(kAllLanes, row, holder);
        uint32_t found[kPieces];
        codes.gather(found, [&](int) { return own; }, [&](int i) { return subs[i]; });
        const float* centroid = queries.at(query, __shfl_sync(kAllLanes, list, holder)).centroid;
        return part.score(centroid, queries.metric, [&](int i) {
          return reinterpret_cast<const float*>(
              reinterpret_cast<const char*>(in_first_codeword[i]) +
              uint64_t{found[i]} * (4 * dsub));
        });
      };
    });
  }
};

// Looks codes up in an ADC table in shared memory. For l2 each list has its own table; for ip the
// lists share one, and the centroid's product is added.
template <class Table>
struct TableScorer : Scorer {
  FloatQueries queries;
  Table table;
  Codes codes;
  float centroid_score = 0;

  TableScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries), table(book, queries.values, queries.centroids), codes(codes) {}

  __host__ __device__ int shared_bytes() const {
    return round_up<int>(table.entries() * sizeof(float), 16);
  }

  __device__ void open() { codes.open(); }

  // No further than the L2 cache: L1 barely holds the codebook.
  __device__ void prefetch(RowRange rows) const {
    const int64_t byte = rows.begin * codes.bytes + 128 * threadIdx.x;
    if (byte < rows.end * codes.bytes) prefetch_to_l2(codes.data + byte);
  }

  __device__ void enter(int64_t query, int list, bool new_query) {
    Query own = queries.at(query, list);
    if (queries.metric == Metric::kIp && own.centroid) {
      const float* centroid = own.centroid;
      own.centroid = nullptr;
      centroid_score = score_row<1>(own, centroid, 0, queries.dim, kWarp);
      if (!new_query) return;
    }
    table.build(own, dynamic_shared<float>());
    __syncthreads();
  }

  // A warp goes through its rows from the last, one at a time, so it asks for the next ones early.
  __device__ Grade grade(int64_t, int, uint32_t row, int) const {
    prefetch_to_l2(codes.data + codes.start_of(row - min(row, blockDim.x)));
    return queries.grade(centroid_score + Table::look_up(dynamic_shared<float>(), codes, row));
  }
};

}  // namespace torchpq::cuda
