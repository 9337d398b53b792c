#include "kernels/codec.h"
#include "kernels/cuda/device.cuh"

namespace torchpq {
namespace cuda {
namespace {

// A warp a row.
__global__ void residuals_kernel(const __grid_constant__ Residuals args) {
  const int width = static_cast<int>(args.width);
  for (int64_t row = grid_thread() / kWarp; row < args.rows; row += grid_threads() / kWarp) {
    const float* __restrict__ x = args.x + row * width;
    const float* __restrict__ centroid = args.centroids + args.lists[row] * args.width;
    float* __restrict__ residual = args.residuals + row * width;
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp) residual[i] = x[i] - centroid[i];
  }
}

}  // namespace
}  // namespace cuda

void residuals(CudaContext& context, const Residuals& args) {
  cuda::narrow_size(args.width, "the width of the vectors");
  cuda::launch(context, cuda::residuals_kernel, cuda::thread_each(args.rows * cuda::kWarp), args);
}

}  // namespace torchpq
