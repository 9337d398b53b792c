// Rounds each query to int8, and claims room for the bounds of its lists.
#include "kernels/cuda/rows/scalar/integer_scan.cuh"

namespace torchpq::cuda {
namespace {

// Returns what the query's pairs share, with a flat search's centroid_score. Its first_bound is -1
// if the bound cannot hold the query.
__device__ IntegerPair round_query(const IntegerBatch& batch, int query) {
  const Query own = batch.queries.at(batch.first_query + query, 0);
  const int dim = batch.queries.dim, words = batch.plan.steps * kStepWords;
  uint32_t largest = __float_as_uint(0x1p-60f);  // as bits, among which NaN is above infinity
  float score = 0;
#pragma unroll 4
  for (int i = lane_id(); i < dim; i += kWarp) {
    largest = max(largest, __float_as_uint(fabsf(own.values[i] - batch.centre(i))));
    score = add_term(score, own.metric, own.values[i], own.centroid ? own.centroid[i] : 0);
  }
  const float step = max_over_warp(__uint_as_float(largest)) / 127, levels = 1 / step;

  float errors = 0, squares = 0;
  for (int word = lane_id(); word < words; word += kWarp) {
    uint32_t packed = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = 4 * word + j;
      const float value = i < dim ? (own.values[i] - batch.centre(i)) * levels : 0;
      errors = add_term(errors, Metric::kL2, value, rintf(value));
      squares = fmaf(value, value, squares);
      packed |= (__float2int_rn(value) & 0xffu) << 8 * j;
    }
    batch.vectors[query * words + word - word % kStepWords + place_in_step(word % kStepWords)] =
        packed;
  }
  // In steps, with a little for what underflows.
  const auto root = [&](float sum) {
    return sqrtf(sum_over_lanes(sum, kWarp)) * (1 + batch.rounding()) + 1e-6f;
  };
  const float length = step * root(squares);
  return {.query = query,
          .first_bound = length < kLongestBounded ? 0 : -1,
          .centroid_score = sum_over_lanes(score, kWarp),
          .step = step,
          .error = fmaf(step, root(errors), 4 * batch.rounding() * length),
          .length = length};
}

// A warp a query.
__global__ void round_queries_kernel(const __grid_constant__ IntegerBatch batch) {
  const Lists& lists = batch.problem.lists;
  const int query = static_cast<int>(grid_thread() / kWarp),
            nprobe = static_cast<int>(lists.nprobe);
  if (query >= batch.problem.queries) return;
  IntegerPair pair = round_query(batch, query);

  const auto place_of = [&](int probe) {
    const int index = query * nprobe + probe;
    return probe < nprobe ? batch.grouping.place(index, lists.probed(index)) : -1;
  };
  const auto groups_of = [&](int probe, int place) {
    const int64_t rows = place < 0 ? 0 : lists.rows_of(lists.probed(query * nprobe + probe)).size();
    return round_up<int64_t>(rows, kStripRows) / kGroupRows;
  };
  unsigned long long groups = 0, next = 0;
#pragma unroll 4
  for (int probe = lane_id(); probe < nprobe; probe += kWarp)
    groups += groups_of(probe, place_of(probe));
  groups = sum_over_lanes(groups, kWarp);
  if (lane_id() == 0) next = atomicAdd(batch.bounds_taken, groups);
  next = __shfl_sync(kAllLanes, next, 0);
  const bool is_bounded = pair.first_bound == 0 && next + groups <= batch.plan.bounds;

  for (int probe = lane_id(); probe - lane_id() <= nprobe; probe += kWarp) {
    const int place = place_of(probe);
    const int64_t own = groups_of(probe, place), through = sum_through_lane(own);
    pair.first_bound = is_bounded ? static_cast<int>(next + through - own) : -1;
    next += __shfl_sync(kAllLanes, through, kWarp - 1);
    if (probe <= nprobe) batch.first_bounds[query * (nprobe + 1) + probe] = pair.first_bound;
    if (place < 0) continue;
    if (!lists.flat()) pair.centroid_score = lists.probe_scores[query * nprobe + probe];
    batch.pairs[place] = pair;
  }
}

}  // namespace

void round_queries(CudaContext& context, const IntegerBatch& batch) {
  constexpr int kWarps = 4;
  launch(context, round_queries_kernel,
         {ceil_div<int64_t>(batch.problem.queries, kWarps), kWarps * kWarp}, batch);
}

}  // namespace torchpq::cuda
