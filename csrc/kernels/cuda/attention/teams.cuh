// Neighbouring warps that attend for the same rows form a team. They merge their softmaxes in
// shared memory, and hand in one split between them.
#pragma once

#include "kernels/cuda/attention/spans.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {

// Sums are rescaled only when a weight would pass 2**kHeadroom.
constexpr float kHeadroom = 8;

template <class T>
constexpr Operands kOperandsOf =
    std::is_same_v<T, __half> ? Operands::kFloat16 : Operands::kBfloat16;

template <Operands kOperands>
__device__ uint32_t packed(float low, float high) {
  if constexpr (kOperands == Operands::kFloat16) return pack_halves(low, high);
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// One instruction, where exp2f takes four to keep subnormals.
__device__ inline float flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Some rows and channels of the output, and which of their splits.
struct Destination {
  int64_t first_row;
  int rows;
  int first_channel;
  int channels;
  int split;
};

template <int kRows, int kChannels>
struct WarpResult {
  Mass masses[kRows];
  alignas(16) float sums[kRows][kChannels + 4];  // padded for the banks

  // They take the place of all else in dynamic shared memory, between two barriers.
  __device__ static WarpResult& of_warp(int warp) { return dynamic_shared<WarpResult>()[warp]; }

  // By the `threads` threads from a multiple of that number, for the `team` warps they start with.
  __device__ static void hand_in(const Splits& splits, const Destination& to, int team,
                                 int threads) {
    const int thread = threadIdx.x & (threads - 1);
    const WarpResult* results = &of_warp((threadIdx.x - thread) / kWarp);
#pragma unroll 1
    for (int i = thread; i < to.rows * kChannels; i += threads) {
      const int row = i / kChannels, channel = i % kChannels;
      Mass mass = Mass::none();
      float sum = 0;
#pragma unroll 4
      for (int warp = 0; warp < team; ++warp)
        mass.top = fmaxf(mass.top, results[warp].masses[row].top);
#pragma unroll 4
      for (int warp = 0; warp < team; ++warp) {
        const float weight = flushed_exp2(results[warp].masses[row].top - mass.top);
        mass.total = fmaf(results[warp].masses[row].total, weight, mass.total);
        sum = fmaf(results[warp].sums[row][channel], weight, sum);
      }
      if (channel < to.channels)
        splits.hand_in(to.first_row + row, to.split, to.first_channel + channel, mass, sum);
    }
  }
};

}  // namespace torchpq::cuda
