#include "kernels/cuda/device.cuh"
#include "kernels/shortlist.h"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kBits = 8, kMostRows = 8;
constexpr int kPlacesInBlock = 4096;

// Sums each of kCount values over the warp. At each step a lane gives half of them away, so in the
// end it has those from lane * kCount / kWarp on. Every sum has the same order, for any kCount.
template <int kCount, int kApart = kWarp / 2>
__device__ void sum_and_deal(float* values) {
  if constexpr (kApart > 0) {
    constexpr int kKept = std::max(kCount / 2, 1);
    const bool is_upper = lane_id() & kApart;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const float low = values[i], high = values[i + kCount / 2];
      values[i] =
          (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kApart);
    }
    sum_and_deal<kKept, kApart / 2>(values);
  }
}

// A block makes one byte of kRows codes, with its threads side by side along the width.
template <int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 1 ? 2 : 1)
    hash_inputs_kernel(const __grid_constant__ HashInputs args, bool fours) {
  constexpr int kSums = kRows * kBits;
  __shared__ float of_warp[kWarps][kSums];
  const int width = static_cast<int>(args.width);
  const int64_t bytes = ceil_div<int64_t>(args.bits, 8),
                tiles = ceil_div<int64_t>(args.rows, kRows);
  for (int64_t item = blockIdx.x; item < bytes * tiles; item += gridDim.x) {
    const int64_t byte = item / tiles, first_row = item % tiles * kRows;
    const int last_bit = min(args.bits - 1 - byte * kBits, int64_t{kBits - 1}),
              last_row = min(args.rows - 1 - first_row, int64_t{kRows - 1});
    float sums[kSums] = {};
    with_elements(args.x, [&](const auto* x) {
      with_width(fours, [&](auto piece) {
        const float* projection = args.projection + byte * kBits * width;
#pragma unroll(kRows == 1 ? 2 : 1)
        for (int dim = piece * threadIdx.x; dim < width; dim += piece * kThreads) {
          Piece<float, piece> axes[kBits];
          for (int i = 0; i < kBits; ++i)
            axes[i] = load_piece<piece>(projection + int64_t{min(i, last_bit)} * width + dim);
#pragma unroll
          for (int row = 0; row < kRows; ++row) {
            const auto own = load_piece<piece>(x + (first_row + min(row, last_row)) * width + dim);
#pragma unroll
            for (int i = 0; i < kBits * piece; ++i) {
              float& sum = sums[row * kBits + i % kBits];
              sum = fmaf(own[i / kBits], axes[i % kBits][i / kBits], sum);
            }
          }
        }
      });
    });
    sum_and_deal<kSums>(sums);
    __syncthreads();
    for (int i = 0; i < ceil_div(kSums, kWarp); ++i) {
      if (lane_id() * kSums % kWarp == 0)
        of_warp[warp_id()][lane_id() * kSums / kWarp + i] = sums[i];
    }
    __syncthreads();
    const int own = threadIdx.x % kSums, bit = own % kBits;
    float total = args.offset[byte * kBits + min(bit, last_bit)];
    for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp][own];
    const uint32_t signs = __brev(__ballot_sync(kAllLanes, bit <= last_bit && total > 0));
    if (bit == 0 && threadIdx.x / kBits <= last_row)
      args.codes[(first_row + own / kBits) * bytes + byte] = signs >> (24 - lane_id());
  }
}

// A block for a stretch of one input's places.
__global__ void __launch_bounds__(kThreads)
    spread_products_kernel(const __grid_constant__ SpreadProducts args, int64_t length) {
  const int64_t stretches = ceil_div(args.places, length);
  with_elements({args.logits, args.dtype}, [&]<class T>(const T* all) {
    for (int64_t item = blockIdx.x; item < args.count * stretches; item += gridDim.x) {
      const int64_t at = item / stretches, begin = item % stretches * length,
                    end = min(begin + length, args.places);
      T* logits = const_cast<T*>(all) + at * args.places;
      for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) logits[i] = T(-INFINITY);
      __syncthreads();
#pragma unroll 4
      for (int64_t i = at * args.k + threadIdx.x; i < (at + 1) * args.k; i += kThreads) {
        const int64_t pick = args.picks[i];
        const T product(args.products[i]);
        if (pick >= begin && pick < end) logits[pick] = product;
      }
    }
  });
}

}  // namespace
}  // namespace cuda

void hash_inputs(CudaContext& context, const HashInputs& args) {
  using namespace cuda;
  narrow_size(args.width, "D");
  bool fours = in_fours(args.projection, args.width);
  with_elements(args.x, [&](const auto* x) { fours &= in_fours(x, args.width); });
  launch(context, args.rows == 1 ? hash_inputs_kernel<1> : hash_inputs_kernel<kMostRows>,
         {ceil_div<int64_t>(args.bits, 8) * ceil_div<int64_t>(args.rows, kMostRows), kThreads},
         args, fours);
}

// Each block reads all of its input's picks, so it takes at least as many places.
void spread_products(CudaContext& context, const SpreadProducts& args) {
  using namespace cuda;
  const int64_t length = std::max<int64_t>(kPlacesInBlock, args.k);
  launch(context, spread_products_kernel, {args.count * ceil_div(args.places, length), kThreads},
         args, length);
}

}  // namespace torchpq
