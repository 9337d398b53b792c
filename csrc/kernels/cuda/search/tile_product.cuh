// A warpgroup's product of 64 queries, in registers, with a tile of rows in shared memory. Hopper
// multiplies asynchronously with wgmma; other GPUs use mma.sync on the same layouts.
//
// The tile is (chunks, rows) of 16 bytes, and one multiplication spans two chunks. Each warp has 16
// of the queries, as operand A of tensor_cores.cuh. sums[4j + 2h + e] of lane 4g + t belongs to
// the warp's query 8h + g and to row 8j + 2t + e.
#pragma once

#include "kernels/cuda/search/wgmma.cuh"

namespace torchpq::cuda {

// Two chunks of a tile. `address` is in shared memory.
struct TileChunks {
  uint32_t address;
  uint32_t chunk_bytes;

  __device__ TileChunks skip(int chunks) const {
    return {address + chunks * chunk_bytes, chunk_bytes};
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Adds to the sums; a bfloat16 product replaces them.
template <Operands kOperands, class Sum, int kSums>
__device__ void multiply(Sum (&sums)[kSums], uint4 queries, TileChunks rows) {
  // In units of 16 bytes: the start, the distance between chunks, and that between eight rows.
  wgmma<kOperands>(sums, queries,
                   uint64_t{8} << 32 | ((rows.address >> 4) + (rows.chunk_bytes << 12)));
}

// Keeps the compiler from moving a register's uses across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(uint4& value) {
  asm volatile("" : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)::"memory");
}

// From begin_products to finish_products, neither sums nor queries may be touched.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <class Sum, int kSums>
__device__ void finish_products(Sum (&sums)[kSums]) {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (Sum& sum : sums) pin(sum);
}

// By each thread that wrote to a tile, before the barrier.
__device__ inline void publish_tile() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#else

template <Operands kOperands, class Sum, int kSums>
__device__ void multiply(Sum (&sums)[kSums], uint4 queries, TileChunks rows) {
  const uint32_t own =
      rows.skip(lane_id() / 8 % 2).address + 16 * (lane_id() / 16 * 8 + lane_id() % 8);
#pragma unroll
  for (int i = 0; i < kSums; i += 8) {
    const uint4 words = load_matrices(own + 32 * i);
    if constexpr (kOperands == Operands::kBfloat16) {
      for (int j = 0; j < 8; ++j) sums[i + j] = 0;
    }
    mma<kOperands>(sums + i, queries, words.x, words.y);
    mma<kOperands>(sums + i + 4, queries, words.z, words.w);
  }
}

template <class T>
__device__ void pin(T&) {}
__device__ inline void begin_products() {}
template <class Sums>
__device__ void finish_products(Sums&) {}
__device__ inline void publish_tile() {}

#endif

}  // namespace torchpq::cuda
