#include "kernels/cuda/search/frame.cuh"

namespace torchpq::cuda {
namespace {

// A warp a position (they fill whole blocks), over at most 256 evenly spaced values. Those not
// finite are left out.
__global__ void measure_frame_kernel(const __grid_constant__ Sample sample,
                                     const __grid_constant__ Frame frame) {
  constexpr int kPerLane = 8;
  const int position = static_cast<int>(grid_thread() / kWarp),
            dim = frame.padding.source(position);
  const int64_t stride = ceil_div<int64_t>(sample.count, kPerLane * kWarp);
  float values[kPerLane], sum = 0, count = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t index = (i * kWarp + lane_id()) * stride;
    values[i] = dim >= 0 && index < sample.count ? sample.at(index, dim) : NAN;
  }
  for (const float value : values) {
    if (isfinite(value)) sum += value / (kPerLane * kWarp), count += 1.f / (kPerLane * kWarp);
  }
  count = sum_over_lanes(count, kWarp);
  const float centre = sum_over_lanes(sum, kWarp) / fmaxf(count, FLT_MIN);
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
