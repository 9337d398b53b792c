// A warpgroup's product of 64 vectors in registers with a tile of vectors in shared memory. Hopper
// multiplies asynchronously with wgmma; other GPUs use mma.sync on the same layouts.
//
// The tile is (chunks, vectors) of 16 bytes, and one multiplication spans two chunks. Each warp has
// 16 of the 64, as operand A of tensor_cores.cuh. sums[4j + 2h + e] of lane 4g + t belongs to the
// warp's vector 8h + g and to the tile's vector 8j + 2t + e.
#pragma once

#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace torchpq::cuda {

// Two chunks of a tile, in shared memory and in units of 16 bytes.
struct TileChunks {
  uint32_t start;
  uint32_t stride;  // between chunks

  __device__ static TileChunks at(const uint4* tile, uint32_t vectors) {
    return {shared_address(tile) / 16, vectors};
  }
  __device__ TileChunks skip(int chunks) const { return {start + chunks * stride, stride}; }
  __device__ TileChunks from(int vector) const { return {start + vector, stride}; }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Adds to the sums; a product of terms replaces them.
template <Operands kOperands, class Sum, int kSums>
__device__ void multiply(Sum (&sums)[kSums], uint4 operand, TileChunks tile) {
  wgmma<kOperands>(sums, operand, describe(tile.start, tile.stride, 8));
}

template <class Sums>
__device__ void finish_products(Sums& sums) {
  commit_products();
  await_products<0>(sums);
}

#else

template <Operands kOperands, class Sum, int kSums>
__device__ void multiply(Sum (&sums)[kSums], uint4 operand, TileChunks tile) {
  const uint32_t own =
      16 * tile.skip(lane_id() / 8 % 2).from(lane_id() / 16 * 8 + lane_id() % 8).start;
#pragma unroll
  for (int i = 0; i < kSums; i += 8) {
    const uint4 words = load_matrices(own + 32 * i);
    if constexpr (kOperands == Operands::kBfloat16 || kOperands == Operands::kInt8Terms) {
      for (int j = 0; j < 8; ++j) sums[i + j] = 0;
    }
    mma<kOperands>(sums + i, operand, words.x, words.y);
    mma<kOperands>(sums + i + 4, operand, words.z, words.w);
  }
}

template <class T>
__device__ void pin(T&) {}
__device__ inline void begin_products() {}
template <class Sums>
__device__ void finish_products(Sums&) {}
__device__ inline void publish_tile() {}

#endif

// The operands of kStageSteps steps, two a step.
using Stage = uint4[2 * kStageSteps];

// One step's two operands, from the t-th chunk of each of lane t's two vectors. The tile's word
// 4i + t of the step then meets the vector's word 4t + i.
__device__ inline void set_step(uint4* operands, uint4 upper, uint4 lower) {
  pin(operands[0] = {upper.x, lower.x, upper.y, lower.y});
  pin(operands[1] = {upper.z, lower.z, upper.w, lower.w});
}

}  // namespace torchpq::cuda
