#include "kernels/cuda/device.cuh"
#include "kernels/rowwise.h"

namespace torchpq {
namespace cuda {
namespace {

// A block makes kSide rows by kSide outputs, kDepth dimensions at a time, and a thread 4 by 4.
constexpr int kSide = 64, kDepth = 32, kThreads = kSide * kSide / 16;

// kSide vectors on their way to shared memory. They wait in registers, so that loading the next
// dimensions overlaps with multiplying these.
class Panel {
 public:
  using Shared = float[kDepth][kSide + 4];

  __device__ Panel(const float* vectors, int64_t first, int64_t count, int width)
      : vectors_(vectors + first * width),
        count_(static_cast<int>(min(count - first, int64_t{kSide}))),
        width_(width) {
    fetch(0);
  }

  __device__ void advance(Shared& shared, int dim) {
    for (int i = 0; i < kPerThread; ++i) shared[lane_id()][vector(i)] = values_[i];
    fetch(dim + kDepth);
  }

 private:
  static constexpr int kPerThread = kSide * kDepth / kThreads;

  __device__ static int vector(int i) { return warp_id() * kPerThread + i; }

  __device__ void fetch(int first_dim) {
    const int dim = first_dim + lane_id();
    for (int i = 0; i < kPerThread; ++i) {
      const bool real = vector(i) < count_ && dim < width_;
      values_[i] = real ? vectors_[int64_t{vector(i)} * width_ + dim] : 0;
    }
  }

  const float* vectors_;
  int count_;
  int width_;
  float values_[kPerThread];
};

// Each stretch of kDepth is summed apart, which keeps the error near that of a pairwise sum.
__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ Rotate args) {
  __shared__ __align__(16) Panel::Shared of_rows, of_outputs;
  const int width = static_cast<int>(args.width);
  const int own_row = threadIdx.x / (kSide / 4) * 4, own_output = threadIdx.x % (kSide / 4) * 4;
  const int64_t columns = ceil_div<int64_t>(args.outputs, kSide);
  for (int64_t tile = blockIdx.x; tile / columns * kSide < args.rows; tile += gridDim.x) {
    const int64_t first_row = tile / columns * kSide, first_output = tile % columns * kSide;
    Panel rows(args.x, first_row, args.rows, width);
    Panel outputs(args.matrix, first_output, args.outputs, width);
    float totals[16] = {};
    for (int dim = 0; dim < width; dim += kDepth) {
      rows.advance(of_rows, dim);
      outputs.advance(of_outputs, dim);
      __syncthreads();
      float sums[16] = {};
      if (first_row + own_row < args.rows) {
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const auto a = load_piece<4>(&of_rows[d][own_row]),
                     b = load_piece<4>(&of_outputs[d][own_output]);
          for (int i = 0; i < 16; ++i) sums[i] = fmaf(a[i / 4], b[i % 4], sums[i]);
        }
      }
      for (int i = 0; i < 16; ++i) totals[i] += sums[i];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int64_t row = first_row + own_row + i / 4, output = first_output + own_output + i % 4;
      if (row < args.rows && output < args.outputs)
        args.rotated[row * args.outputs + output] = totals[i];
    }
  }
}

}  // namespace
}  // namespace cuda

void rotate(CudaContext& context, const Rotate& args) {
  cuda::narrow_size(args.width, "the width of the vectors");
  const int64_t tiles =
      ceil_div<int64_t>(args.rows, cuda::kSide) * ceil_div<int64_t>(args.outputs, cuda::kSide);
  cuda::launch(context, cuda::rotate_kernel, {tiles, cuda::kThreads}, args);
}

}  // namespace torchpq
