#include <cassert>

#include "kernels/cuda/device.cuh"
#include "kernels/gradients.h"

namespace torchpq {
namespace cuda {
namespace {

// `lanes` threads, a power of two, copy a row of `units`.
template <class Unit>
__global__ void take_rows_kernel(const __grid_constant__ TakeRows args, int units, int lanes) {
  for (int64_t item = shift_down(grid_thread(), lanes); item < args.count;
       item += shift_down(grid_threads(), lanes)) {
    const int64_t id = args.ids[item];
    assert(id >= 0 && id < args.rows && "index out of range");
    for (int unit = threadIdx.x & (lanes - 1); unit < units; unit += lanes) {
      reinterpret_cast<Unit*>(args.taken)[item * units + unit] =
          reinterpret_cast<const Unit*>(args.table)[id * units + unit];
    }
  }
}

template <class Unit>
bool try_take_rows(CudaContext& context, const TakeRows& args) {
  if (args.bytes % sizeof(Unit) != 0 || !aligned(args.table, sizeof(Unit))) return false;
  const int units = narrow_size(args.bytes / sizeof(Unit), "a row's bytes");
  const int lanes = power_of_two(units, 1, kWarp);
  launch(context, take_rows_kernel<Unit>, thread_each(args.count * lanes), args, units, lanes);
  return true;
}

// A warp for each product, which reads kWidth elements to a lane.
template <class T, int kWidth>
__global__ void row_products_kernel(const __grid_constant__ RowProducts args, int dim) {
  for (int64_t item = grid_thread() / kWarp; item < args.count * args.k;
       item += grid_threads() / kWarp) {
    const int64_t row = args.picks[item];
    float sum = NAN;
    if (row >= 0 && row < args.rows) {
      const T* input = static_cast<const T*>(args.inputs.data) + item / args.k * dim;
      const T* weights = static_cast<const T*>(args.weight.data) + row * dim;
      sum = lane_id() == 0 && args.bias.data != nullptr ? load_float(args.bias, row) : 0;
#pragma unroll 4
      for (int first = lane_id() * kWidth; first < dim; first += kWarp * kWidth) {
        const auto a = load_piece<kWidth>(input + first), b = load_piece<kWidth>(weights + first);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum = fmaf(a[i], b[i], sum);
      }
    }
    sum = sum_over_lanes(sum, kWarp);
    if (lane_id() == 0) args.products[item] = sum;
  }
}

}  // namespace
}  // namespace cuda

void take_rows(CudaContext& context, const TakeRows& args) {
  using namespace cuda;
  if (try_take_rows<uint4>(context, args) || try_take_rows<uint32_t>(context, args)) return;
  try_take_rows<uint8_t>(context, args);
}

void row_products(CudaContext& context, const RowProducts& args) {
  using namespace cuda;
  const int dim = narrow_size(args.dim, "D");
  with_elements(args.weight, [&]<class T>(const T* weight) {
    constexpr int kWide = sizeof(uint4) / sizeof(T);
    const bool is_wide = dim % kWide == 0 && aligned(weight, sizeof(uint4)) &&
                         aligned(args.inputs.data, sizeof(uint4));
    launch(context, is_wide ? row_products_kernel<T, kWide> : row_products_kernel<T, 1>,
           thread_each(args.count * args.k * kWarp), args, dim);
  });
}

}  // namespace torchpq
