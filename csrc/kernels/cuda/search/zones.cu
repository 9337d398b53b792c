#include "kernels/cuda/keys.cuh"
#include "kernels/cuda/search/arena.cuh"
#include "kernels/cuda/search/zones.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kSampled = 16;  // a warp each
constexpr float kFar = 16;    // times the usual distance to the nearest other in the sample

// One from each sixteenth. The jitter keeps a period in the data from hiding a group.
__device__ int64_t sampled(int index, int64_t count) {
  const uint32_t jitter = (index + 1) * 0x9e3779b1u;
  return (index * count + (count * (jitter >> 16) >> 16)) / kSampled;
}

// By one warp. Each leader is the first of the sample that is far from those before it.
__device__ void choose_leaders(const float (&squares)[kSampled][kSampled + 1], const float* vectors,
                               int64_t count, int dim, Zones::Leaders& leaders) {
  const int own = lane_id() % kSampled;
  float nearest = INFINITY;
  for (int other = 0; other < kSampled; ++other) {
    if (squares[own][other] > 0) nearest = fminf(nearest, squares[own][other]);
  }
  const float far = kFar * kFar * cost_of_grade(nth_in_warp(grade_of_cost(nearest), kWarp / 2));
  int found = 0, own_leader = 0;  // of zone `lane`
  unsigned left = __ballot_sync(kAllLanes, lane_id() < kSampled && nearest <= far);
  for (; left != 0 && found < Zones::kMost; ++found) {
    const int leader = __ffs(left) - 1;
    if (lane_id() == found) own_leader = leader;
    left &= __ballot_sync(kAllLanes, squares[own][leader] > far);
  }
  const int zone = lane_id() % Zones::kMost, other = lane_id() / Zones::kMost % Zones::kMost;
  const int first = __shfl_sync(kAllLanes, own_leader, zone),
            second = __shfl_sync(kAllLanes, own_leader, other);
  if (lane_id() < Zones::kMost * Zones::kMost)
    leaders.apart[zone][other] =
        zone == other ? 0 : fmaf(sqrtf(squares[first][second]), 1.01f, 0x1p-50f);
  if (lane_id() < Zones::kMost) leaders.vectors[zone] = vectors + sampled(first, count) * dim;
  if (lane_id() == 0) leaders.count = left == 0 ? found : 1;
}

// Every block chooses the same leaders, and then files its share of the vectors.
__global__ void __launch_bounds__(kSampled* kWarp)
    find_zones_kernel(const float* vectors, int64_t count, int dim, Zones zones) {
  __shared__ float squares[kSampled][kSampled + 1];
  __shared__ Zones::Leaders leaders;
  float sums[kSampled] = {};
  for (int i = lane_id(); i < dim; i += kWarp) {
    const float own = vectors[sampled(warp_id(), count) * dim + i];
#pragma unroll
    for (int other = 0; other < kSampled; ++other)
      sums[other] =
          add_term(sums[other], Metric::kL2, own, vectors[sampled(other, count) * dim + i]);
  }
#pragma unroll
  for (int other = 0; other < kSampled; ++other) {
    const float sum = sum_over_lanes(sums[other], kWarp);
    if (lane_id() == 0) squares[warp_id()][other] = sum;
  }
  __syncthreads();
  if (warp_id() == 0) choose_leaders(squares, vectors, count, dim, leaders);
  __syncthreads();
  if (grid_thread() == 0) *zones.leaders = leaders;
  for (int64_t i = grid_thread() / kWarp; i < count; i += grid_threads() / kWarp) {
    const int zone = leaders.nearest(vectors + i * dim, dim);
    if (lane_id() == 0) zones.of_vector[i] = zone;
  }
}

}  // namespace

Zones find_zones(CudaContext& context, const float* vectors, int64_t count, int dim) {
  Zones zones;
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(zones.leaders, 1);
    arena.take(zones.of_vector, count);
  });
  const int64_t blocks =
      std::min<int64_t>(ceil_div<int64_t>(count, 2 * kSampled), Device::current().processors);
  launch(context, find_zones_kernel, {blocks, kSampled * kWarp}, vectors, count, dim, zones);
  if (is_counting)
    tally("zones", fetched(context, reinterpret_cast<unsigned*>(&zones.leaders->count), 1)[0] > 1);
  return zones;
}

}  // namespace torchpq::cuda
