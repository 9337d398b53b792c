// Scattered rows that each query is to score exactly.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// Words between counters; atomics on one cache line would queue up.
constexpr int kCounterStride = 8;

struct alignas(8) Candidate {
  int row;
  int list;
};

struct Candidates {
  static constexpr unsigned kOverflowed = 1u << 30;  // a count beyond any capacity

  Candidate* rows = nullptr;   // (queries, capacity)
  unsigned* counts = nullptr;  // (queries, kCounterStride), also beyond the capacity
  unsigned capacity = 0;

  __device__ unsigned* count(int64_t query) const { return counts + query * kCounterStride; }
  __device__ Candidate* of(int64_t query) const { return rows + query * capacity; }
};

// A scan passes over about this many rows in the time that it takes to score a scattered one.
constexpr int kRowsForGathered = 32, kAlwaysGathered = 256;

}  // namespace torchpq::cuda
