// Rounds each query to int8, and claims room for the bounds of its lists. The same launch
// prepares the lists.
#include "kernels/cuda/rows/scalar/prepare_lists.cuh"

namespace torchpq::cuda {
namespace {

// Returns what the query's pairs share, with a flat search's centroid_score. Its first_bound is -1
// if the bound cannot hold the query.
__device__ IntegerPair round_query(const IntegerBatch& batch, int query, const float* leader) {
  const Query own = batch.queries.at(batch.first_query + query, 0);
  const int dim = batch.queries.dim, words = batch.plan.steps * kStepWords;
  uint32_t largest = __float_as_uint(0x1p-60f);  // as bits, among which NaN is above infinity
  float score = 0;
#pragma unroll 4
  for (int i = lane_id(); i < dim; i += kWarp) {
    largest = max(largest, __float_as_uint(fabsf(own.values[i] - batch.centre(leader, i))));
    score = add_term(score, own.metric, own.values[i], own.centroid ? own.centroid[i] : 0);
  }
  const float step = max_over_warp(__uint_as_float(largest)) / 127, levels = 1 / step;

  float errors = 0, squares = 0;
  for (int word = lane_id(); word < words; word += kWarp) {
    uint32_t packed = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = 4 * word + j;
      const float value = i < dim ? (own.values[i] - batch.centre(leader, i)) * levels : 0;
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

// By a whole block. Its last warp, which has the fewest probes, rounds.
__device__ void prepare_query(const IntegerBatch& batch, int query) {
  __shared__ IntegerPair rounded;
  __shared__ int zone;
  __shared__ unsigned long long claimed;
  const Zones& zones = batch.zones;
  const Lists& lists = batch.problem.lists;
  const int nprobe = static_cast<int>(lists.nprobe), probes = lists.probes_of(query);
  if (threadIdx.x >= blockDim.x - kWarp) {
    const float* values = batch.queries.at(batch.first_query + query, 0).values;
    const int nearest = zones.are_several() ? zones.leaders->nearest(values, batch.queries.dim) : 0;
    const IntegerPair own = round_query(batch, query, zones.leader(nearest));
    if (lane_id() == 0) rounded = own, zone = nearest;
  }

  const auto place_of = [&](int probe) {
    const int index = query * nprobe + probe;
    return probe < probes ? batch.grouping.place(index, lists.probed(index)) : -1;
  };
  const auto groups_of = [&](int probe) {
    const int list = probe < probes ? lists.probed(query * nprobe + probe) : -1;
    return list < 0 ? 0 : round_up<int64_t>(lists.rows_of(list).size(), kStripRows) / kGroupRows;
  };
  int place = place_of(threadIdx.x);
  int64_t groups = 0;
#pragma unroll 4
  for (int probe = threadIdx.x; probe < probes; probe += blockDim.x) groups += groups_of(probe);
  groups = sum_through_thread(groups).total;
  if (threadIdx.x == 0) claimed = atomicAdd(batch.bounds_taken, groups);
  __syncthreads();
  IntegerPair pair = rounded;
  int64_t next = claimed;
  const bool is_bounded = pair.first_bound == 0 && next + groups <= batch.plan.bounds;

  for (int probe = threadIdx.x; probe - threadIdx.x <= probes; probe += blockDim.x) {
    const int64_t own = groups_of(probe);
    const int next_place = place_of(probe + blockDim.x);
    const auto [through, total] = sum_through_thread(own);
    pair.first_bound = is_bounded ? static_cast<int>(next + through - own) : -1;
    next += total;
    if (probe <= probes) batch.first_bounds[query * (nprobe + 1) + probe] = pair.first_bound;
    if (place >= 0) {
      if (!lists.flat()) pair.centroid_score = lists.probe_scores[query * nprobe + probe];
      if (zones.are_several()) {  // The list's rows meet the query as if it had their centre.
        const int theirs = zones.of_vector[lists.probed(query * nprobe + probe)];
        pair.error = rounded.error + zones.leaders->apart[zone][theirs];
      }
      batch.pairs[place] = pair;
    }
    place = next_place;
  }
}

// A block a query, and then a warp a list.
__global__ void round_queries_kernel(const __grid_constant__ IntegerBatch batch) {
  const int64_t list = (grid_thread() - batch.problem.queries * blockDim.x) / kWarp;
  if (blockIdx.x < batch.problem.queries) return prepare_query(batch, blockIdx.x);
  if (list < batch.problem.lists.count) prepare_list(batch, static_cast<int>(list));
}

}  // namespace

void round_queries(CudaContext& context, const IntegerBatch& batch) {
  const Lists& lists = batch.problem.lists;
  const int threads = power_of_two(lists.nprobe + kWarp, 2 * kWarp, 256);
  launch(context, round_queries_kernel,
         {batch.problem.queries + ceil_div<int64_t>(lists.count * kWarp, threads), threads}, batch);
}

}  // namespace torchpq::cuda
