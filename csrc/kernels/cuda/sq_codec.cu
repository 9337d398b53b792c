#include "kernels/codec.h"
#include "kernels/cuda/scalar_rows.cuh"

namespace torchpq {
namespace cuda {
namespace {

// Two's complement has one more level below zero than above.
__device__ float nearest_level(float value, float top) {
  return rintf(fminf(fmaxf(value, -top - 1), top));
}

// By a whole warp. `unit` is the scale that clips nothing.
template <class T>
__device__ float best_clipping(const T* x, int dim, float unit) {
  float errors[SqEncode::kClippings] = {};
  for (int i = lane_id(); i < dim; i += kWarp) {
    const float value = static_cast<float>(x[i]) / unit;
#pragma unroll
    for (int j = 0; j < SqEncode::kClippings; ++j) {
      const float clipping = SqEncode::clipping(j);
      const float error = value - nearest_level(value * (1 / clipping), 7) * clipping;
      errors[j] = fmaf(error, error, errors[j]);
    }
  }
  float least = INFINITY, best = 1;
#pragma unroll
  for (int j = 0; j < SqEncode::kClippings; ++j) {
    const float total = sum_over_lanes(errors[j], kWarp);
    if (total < least) least = total, best = SqEncode::clipping(j);
  }
  return best;
}

// A warp a row, which it reads again from the L1 cache.
template <class T>
__global__ void sq_encode_kernel(const T* values, const __grid_constant__ SqEncode args) {
  const int dim = static_cast<int>(args.format.m), bytes = static_cast<int>(args.format.bytes());
  const bool has_nibbles = args.format.bits == 4;
  const float top = has_nibbles ? 7 : 127;
  for (int64_t row = grid_thread() / kWarp; row < args.rows; row += grid_threads() / kWarp) {
    const T* x = values + row * dim;
    uint32_t largest = 0;  // as bits, among which NaN is larger than infinity
#pragma unroll 4
    for (int i = lane_id(); i < dim; i += kWarp)
      largest = max(largest, __float_as_uint(fabsf(x[i])));
    float scale = __uint_as_float(__reduce_max_sync(kAllLanes, largest)) / top;
    if (!isfinite(scale)) scale = NAN;
    if (scale > 0 && has_nibbles) scale *= best_clipping(x, dim, scale);
    if (lane_id() == 0) args.scales[row] = scale;
    const auto level = [&](int i) {
      return i < dim && scale > 0
                 ? static_cast<int>(nearest_level(static_cast<float>(x[i]) / scale, top))
                 : 0;
    };
    for (int i = lane_id(); i < bytes; i += kWarp) {
      const int byte = has_nibbles ? (level(2 * i) & 0xf) | level(2 * i + 1) * 16 : level(i);
      args.codes[row * bytes + i] = static_cast<uint8_t>(byte);
    }
  }
}

// A thread a piece.
template <int kBits, int kWidth>
__global__ void sq_decode_kernel(const __grid_constant__ SqDecode args) {
  const auto& [codes, scales, format] = args.stored;
  const int64_t pieces = format.m / kWidth;
  for (int64_t i = grid_thread(); i < args.rows * pieces; i += grid_threads()) {
    const int64_t row = i / pieces, stored = row * args.step;
    const auto piece = ScalarPiece<kBits, kWidth>::load(
        codes + stored * format.bytes(), static_cast<uint32_t>(i - row * pieces) * kWidth);
    Piece<float, kWidth> decoded;
    for (int j = 0; j < kWidth; ++j) decoded.values[j] = piece.at(j, scales[stored]);
    reinterpret_cast<Piece<float, kWidth>*>(args.decoded)[i] = decoded;
  }
}

}  // namespace
}  // namespace cuda

void sq_encode(CudaContext& context, const SqEncode& args) {
  cuda::narrow_size(args.format.m, "the width of x");
  cuda::with_elements(args.x, [&]<class T>(const T* x) {
    cuda::launch(context, cuda::sq_encode_kernel<T>, cuda::thread_each(args.rows * cuda::kWarp), x,
                 args);
  });
}

void sq_decode(CudaContext& context, const SqDecode& args) {
  const bool fours = cuda::whole_words<4>(args.stored);
  cuda::with_bits(args.stored.format.bits, [&](auto bits) {
    cuda::launch(context, fours ? cuda::sq_decode_kernel<bits, 4> : cuda::sq_decode_kernel<bits, 1>,
                 cuda::thread_each(args.rows * args.stored.format.m / (fours ? 4 : 1)), args);
  });
}

}  // namespace torchpq
