// The vectors to refine by, as the rows of a range search. They have the exact scan alone.
#include "kernels/cuda/filter/filter.cuh"
#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/scaled_scorer.cuh"

namespace torchpq::cuda {

// The centre is the centroid of list 0.
template <int kBits>
struct FineScorer : ScaledScorer<kBits> {
  using ScaledScorer<kBits>::ScaledScorer;

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    return ScaledScorer<kBits>::grade(query, 0, row, rows);
  }
};

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const FineVectors& rows) {
  using namespace cuda;
  const ScalarCodes stored{
      static_cast<const uint8_t*>(rows.values), rows.scales, {rows.dim, rows.bits}};
  const RowCosts costs{.exact_row = 6 + stored.format.bytes() / 11.0, .exact_list = 100};
  for_filtered_batches(context, args, rows.dim, false, [&](const Job& job, const Search& batch) {
    const FloatQueries queries(static_cast<const float*>(batch.queries), rows.centre, rows.dim,
                               batch.metric);
    tally("exact");
    with_bits<8, 16>(rows.bits, [&](auto bits) {
      exact_scan(job, costs, FineScorer<bits>(queries, stored), {});
    });
  });
}
