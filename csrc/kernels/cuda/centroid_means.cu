// Float atomics do not repeat, so sums are taken in 64-bit fixed point. Each cluster has its own
// exponent, found in a first pass, so that light or small clusters keep their precision.
#include "kernels/codec.h"
#include "kernels/cuda/device.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kExponentBias = 1023;  // that of a double, so that 0 means "nothing yet"

using Fixed = unsigned long long;  // two's complement

struct Sums {
  Fixed* values;      // (m, k, dsub)
  Fixed* weights;     // (m, k)
  int2* exponents;    // (m, k): the largest biased exponent of a weighted value, and of a weight
  int fraction_bits;  // leaves room for every row to join one cluster

  __device__ static int exponent_of(double value) { return __double2hiint(value) >> 20 & 0x7ff; }

  // The reciprocal of the last place, a power of two.
  __device__ double scale(int exponent) const {
    return __hiloint2double(
        min(2 * kExponentBias + fraction_bits - exponent, 2 * kExponentBias) << 20, 0);
  }
};

// A warp's lanes lie along a row, so that its loads and atomics coalesce.
template <class T, bool kMeasure>
__global__ void __launch_bounds__(kThreads)
    sum_clusters_kernel(const __grid_constant__ CentroidMeans args, const T* x, Sums sums,
                        int width, Divider by_dsub) {
  const int dim = static_cast<int>(args.m * args.dsub), dsub = static_cast<int>(args.dsub);
  for (int64_t row = shift_down(grid_thread(), width); row < args.rows;
       row += shift_down(grid_threads(), width)) {
#pragma unroll 4
    for (int column = threadIdx.x & (width - 1); column < dim; column += width) {
      const int sub = by_dsub.divide(column), offset = column - sub * dsub;
      const int label = args.labels[row * args.m + sub];
      const double weight = args.weights ? args.weights[row * args.m + sub] : 1.f;
      const double value = weight * static_cast<float>(x[row * dim + column]);
      if (label < 0 || label >= args.k) continue;
      const int64_t cluster = sub * args.k + label;
      if constexpr (kMeasure) {
        // A stale read only costs an atomic.
        int2* exponents = sums.exponents + cluster;
        const int2 known = __ldcg(exponents);
        if (Sums::exponent_of(value) > known.x) atomicMax(&exponents->x, Sums::exponent_of(value));
        if (offset == 0 && Sums::exponent_of(weight) > known.y)
          atomicMax(&exponents->y, Sums::exponent_of(weight));
      } else {
        const int2 exponents = __ldg(sums.exponents + cluster);
        atomicAdd(sums.values + cluster * dsub + offset,
                  __double2ll_rn(value * sums.scale(exponents.x)));
        if (offset == 0)
          atomicAdd(sums.weights + cluster, __double2ll_rn(weight * sums.scale(exponents.y)));
      }
    }
  }
}

__global__ void divide_kernel(const __grid_constant__ CentroidMeans args, Sums sums) {
  for (int64_t i = grid_thread(); i < args.m * args.k * args.dsub; i += grid_threads()) {
    const int64_t cluster = i / args.dsub;
    const int2 exponents = sums.exponents[cluster];
    const double weight = static_cast<int64_t>(sums.weights[cluster]) / sums.scale(exponents.y);
    const double sum = static_cast<int64_t>(sums.values[i]) / sums.scale(exponents.x);
    args.means[i] = weight > 0 ? static_cast<float>(sum / weight) : 0;
    if (i == cluster * args.dsub) args.totals[cluster] = static_cast<float>(weight);
  }
}

template <class T>
void average(CudaContext& context, const CentroidMeans& args, const T* x) {
  const int dim = narrow_size(args.m * args.dsub, "M * dsub");
  const int64_t clusters = args.m * args.k, words = clusters * (args.dsub + 2);
  Fixed* memory = context.scratch<Fixed>(words);
  zero(context, memory, words * sizeof(Fixed));
  const Sums sums{memory + 2 * clusters, memory + clusters, reinterpret_cast<int2*>(memory),
                  61 - static_cast<int>(std::bit_width<uint64_t>(args.rows))};
  if (args.rows > 0) {
    const int width = power_of_two(dim, 1, kWarp);
    for (const auto kernel : {sum_clusters_kernel<T, true>, sum_clusters_kernel<T, false>}) {
      launch(context, kernel, thread_each(args.rows * width), args, x, sums, width,
             Divider(args.dsub));
    }
  }
  launch(context, divide_kernel, thread_each(clusters * args.dsub), args, sums);
}

}  // namespace
}  // namespace cuda

void centroid_means(CudaContext& context, const CentroidMeans& args) {
  cuda::with_elements(args.x, [&](const auto* x) { cuda::average(context, args, x); });
}

}  // namespace torchpq
