#include "kernels/cuda/rounding.cuh"
#include "kernels/rowwise.h"

namespace torchpq {
namespace cuda {
namespace {

// A warp a row, which it reads again from the L1 cache.
__global__ void normalize_kernel(const __grid_constant__ Normalize args) {
  const int width = static_cast<int>(args.width);
  for (int64_t row = grid_thread() / kWarp; row < args.rows; row += grid_threads() / kWarp) {
    const float* x = args.x + row * width;
    float largest = 0, squares = 0;
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp) largest = fmaxf(largest, fabsf(x[i]));
    const float scale = scale_to(max_over_warp(largest), 0);
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp)
      squares = fmaf(x[i] * scale, x[i] * scale, squares);
    squares = sum_over_lanes(squares, kWarp);
    const float length = squares == 0 ? 1 : sqrtf(squares);
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp)
      args.unit[row * width + i] = x[i] * scale / length;
  }
}

}  // namespace
}  // namespace cuda

void normalize(CudaContext& context, const Normalize& args) {
  cuda::narrow_size(args.width, "the width of the vectors");
  cuda::launch(context, cuda::normalize_kernel, cuda::thread_each(args.rows * cuda::kWarp), args);
}

}  // namespace torchpq
