// The cosine from scorers that know only l2 and ip: a row's squared length is its l2 score against
// the origin.
#pragma once

#include "kernels/cuda/search/float_queries.cuh"
#include "kernels/cuda/search/plan.cuh"

namespace torchpq::cuda {

// For the cosine, one query of zeros by l2.
inline std::optional<FloatQueries> origin_for(CudaContext& context, const FloatQueries& queries) {
  if (!queries.is_cosine) return std::nullopt;
  float* zeros = context.scratch<float>(queries.dim);
  zero(context, zeros, queries.dim * sizeof(float));
  return FloatQueries(zeros, queries.centroids, queries.dim, Metric::kL2);
}

template <class Plain>
struct CosineScorer : Scorer {
  static constexpr int kResidentBlocks = 1;

  Plain products, squares;
  bool has_centroids;

  __host__ __device__ int shared_bytes() const { return 2 * products.shared_bytes(); }

  __device__ void open() {
    products.open();
    squares.open();
    squares.use_shared_from(products.shared_bytes());
  }

  __device__ void send_for(uint32_t row) const { products.send_for(row); }
  __device__ void prefetch(RowRange rows) const { products.prefetch(rows); }

  __device__ void enter(int64_t query, int list, bool new_query) {
    products.enter(query, list, new_query);
    if (new_query || has_centroids) squares.enter(0, list, true);
  }

  __device__ Grade grade(int64_t query, int list, uint32_t row, int rows) const {
    const float cost = cost_of_grade(products.grade(query, list, row, rows));
    return grade_of_cost(cosine_of(cost, cost_of_grade(squares.grade(0, list, row, rows))));
  }
};

// Calls body(scorer), where scorer_of(queries) makes one for l2 or ip.
template <class ScorerOf, class Body>
void with_any_metric(const FloatQueries& queries, const std::optional<FloatQueries>& origin,
                     const ScorerOf& scorer_of, const Body& body) {
  if (!origin) return body(scorer_of(queries));
  body(CosineScorer<decltype(scorer_of(queries))>{
      {}, scorer_of(queries), scorer_of(*origin), queries.centroids != nullptr});
}

// What a CosineScorer costs, given what a plain one does.
inline RowCosts for_cosine(RowCosts costs) {
  costs.measure_row = costs.exact_row;
  costs.exact_row *= 2;
  costs.rescore_row *= 2;
  costs.adc_bytes *= 2;
  return costs;
}

constexpr int kMeasuringThreads = 512;

// Each block takes an equal share of the rows, in whatever lists they lie.
template <class Scorer>
__global__ void __launch_bounds__(kMeasuringThreads, Scorer::kResidentBlocks)
    measure_rows_kernel(const __grid_constant__ Lists lists, Scorer scorer, float* lengths) {
  const int64_t share = ceil_div<int64_t>(lists.rows, gridDim.x);
  const auto own_rows = [&](int64_t list) {
    const RowRange all = list < lists.count ? lists.rows_of(list) : RowRange{};
    return RowRange{max(all.begin, blockIdx.x * share), min(all.end, (blockIdx.x + 1) * share)};
  };
  scorer.open();
  for (int first = 0; first < lists.count; first += kWarp) {
    for (unsigned met = __ballot_sync(kAllLanes, own_rows(first + lane_id()).size() > 0); met != 0;
         met &= met - 1) {
      const int list = first + __ffs(met) - 1;
      const RowRange rows = own_rows(list);
      __syncthreads();
      scorer.enter(0, list, true);
      for (int64_t row = rows.begin + warp_id() * kWarp; row < rows.end; row += blockDim.x) {
        const int lanes = static_cast<int>(min(rows.end - row, int64_t{kWarp}));
        const auto own = static_cast<uint32_t>(row + min(lane_id(), lanes - 1));
        const Grade grade = scorer.grade(0, list, lists.row_at(own), lanes);
        if (lane_id() < lanes) lengths[own] = sqrtf(cost_of_grade(grade));
      }
    }
  }
}

// The length of the row at each position of a list, from a scorer of the origin.
template <class Scorer>
const float* measure_rows(const Job& job, const Scorer& scorer) {
  const Lists& lists = job.problem.lists;
  float* lengths = job.context.scratch<float>(lists.rows);
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(lists.rows, kMeasuringThreads),
                                           2 * Scorer::kResidentBlocks * job.device.processors);
  launch(job.context, measure_rows_kernel<Scorer>,
         {blocks, kMeasuringThreads, scorer.shared_bytes()}, lists, scorer, lengths);
  return lengths;
}

}  // namespace torchpq::cuda
