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
                                     const __grid_constant__ Frame frame) {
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
  if (lane_id() == 0) frame.centre[position] = centre, frame.spread[position] = spread;
}

}  // namespace

Frame measure_frame(CudaContext& context, const Sample& sample, const Padding& padding) {
  const int positions = static_cast<int>(padding.steps() * kStepBytes / sizeof(__half));
  float* memory = context.scratch<float>(2 * positions + 1);
  const Frame frame{padding, positions, memory, memory + positions, memory + 2 * positions};
  launch(context, measure_frame_kernel, thread_each(int64_t{positions} * kWarp), sample, frame);
  return frame;
}

}  // namespace torchpq::cuda
