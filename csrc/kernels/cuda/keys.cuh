// A cost (lower is better: distance, or negated inner product) and a row as one integer whose order
// is the order of results.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// A cost as an unsigned integer in the same order. A Hamming distance is its own grade.
using Grade = uint32_t;
using Key = unsigned long long;  // grade in the high half, row in the low half

constexpr Grade kNoGrade = 0xffffffff;  // NaN, or masked: never a result
constexpr Key kNoKey = ~Key{0};

__device__ inline Grade grade_of_cost(float cost) {
  const uint32_t bits = __float_as_uint(cost + 0.f);  // -0 ties with 0
  return isnan(cost) ? kNoGrade : bits ^ ((static_cast<int32_t>(bits) >> 31) | 0x80000000);
}

__device__ inline float cost_of_grade(Grade grade) {
  return __uint_as_float(grade ^ ((static_cast<int32_t>(~grade) >> 31) | 0x80000000));
}

// The n-th lowest of the lanes' grades, for 1 <= n <= kWarp. It takes up to n rounds.
__device__ inline Grade nth_in_warp(Grade own, int n) {
  for (;;) {
    const Grade lowest = __reduce_min_sync(kAllLanes, own);
    n -= __popc(__ballot_sync(kAllLanes, own == lowest));
    if (n <= 0) return lowest;
    if (own == lowest) own = kNoGrade;
  }
}

__device__ inline Key make_key(Grade grade, uint32_t row) { return Key{grade} << 32 | row; }
__device__ inline Grade grade_of(Key key) { return static_cast<Grade>(key >> 32); }
__device__ inline uint32_t row_of(Key key) { return static_cast<uint32_t>(key); }

}  // namespace torchpq::cuda
