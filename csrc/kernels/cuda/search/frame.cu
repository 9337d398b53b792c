#include "kernels/cuda/search/frame.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kPerLane = 8;

// Over a warp's values, of term(value) where that is finite.
template <class Term>
__device__ float mean_of(const float (&values)[kPerLane], const Term& term) {
  constexpr float kShare = 1.f / (kPerLane * kWarp);  // keeps the sum from overflowing
  float sum = 0, count = 0;
  for (const float value : values) {
    if (isfinite(term(value))) sum += term(value) * kShare, count += kShare;
  }
  return sum_over_lanes(sum, kWarp) / fmaxf(sum_over_lanes(count, kWarp), FLT_MIN);
}

// A warp a position (they fill whole blocks), over at most 256 evenly spaced values. A stray one
// would pull the mean away from all others, so the centre is that of those near it.
__global__ void measure_frame_kernel(const __grid_constant__ Sample sample,
                                     const __grid_constant__ Frame frame, Zones zones,
                                     const float* centroid) {
  const int position = static_cast<int>(grid_thread() / kWarp),
            dim = frame.padding.source(position);
  const int64_t stride = ceil_div<int64_t>(sample.count, kPerLane * kWarp);
  float values[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t index = (i * kWarp + lane_id()) * stride;
    values[i] = dim >= 0 && index < sample.count ? sample.at(index, dim) : NAN;
  }
  const float mean = mean_of(values, [](float x) { return x; });
  const float near = 6 * mean_of(values, [&](float x) { return fabsf(x - mean); });
  const float centre = mean_of(values, [&](float x) { return fabsf(x - mean) <= near ? x : NAN; });
  float spread = 0;
  for (const float value : values) {
    if (isfinite(value)) spread = fmaxf(spread, fabsf(value - centre));
  }
  spread = max_over_warp(spread);
  if (lane_id() == 0) frame.spread[position] = spread;
  if (lane_id() >= frame.centres) return;
  const float* leader = dim >= 0 ? zones.leader(lane_id()) : nullptr;
  frame.centre[lane_id() * frame.positions + position] =
      leader == nullptr ? centre : leader[dim] - (centroid != nullptr ? centroid[dim] : 0);
}

// The median of three rows ignores one stray value.
__global__ void centre_on_lists_kernel(const __grid_constant__ Frame frame, Floats points,
                                       const __grid_constant__ Lists lists) {
  const int index = static_cast<int>(grid_thread()), dim = index % frame.positions;
  if (index >= frame.centres * frame.positions) return;
  const RowRange rows = lists.rows_of(index / frame.positions);
  const auto at = [&](int64_t row) { return load_float(points, row * frame.padding.dim + dim); };
  const float centre =
      rows.size() > 0 && dim < frame.padding.dim
          ? median(at(rows.begin), at(rows.begin + rows.size() / 2), at(rows.end - 1))
          : 0;
  frame.centre[index] = isfinite(centre) ? centre : 0;
}

}  // namespace

Frame measure_frame(CudaContext& context, const Sample& sample, const Padding& padding,
                    const Zones& zones, const float* centroid) {
  const int positions = static_cast<int>(padding.steps() * kStepBytes / sizeof(__half));
  const int centres = zones.leaders != nullptr ? Zones::kMost : 1;
  float* centre = context.scratch<float>(int64_t{centres + 1} * positions + 1);
  float* spread = centre + int64_t{centres} * positions;
  const Frame frame{padding, positions, centre, spread, spread + positions, centres};
  launch(context, measure_frame_kernel, thread_each(int64_t{positions} * kWarp), sample, frame,
         zones, centroid);
  return frame;
}

Frame centred_on_lists(CudaContext& context, const Frame& frame, Floats points,
                       const Lists& lists) {
  tally("list_centres");
  Frame local = frame;
  local.centres = static_cast<int>(lists.count);
  local.centre = context.scratch<float>(lists.count * frame.positions);
  launch(context, centre_on_lists_kernel, thread_each(lists.count * frame.positions), local, points,
         lists);
  return local;
}

}  // namespace torchpq::cuda
