// A warp's run of neighbouring rows, which it tests together.
#pragma once

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

struct RowRun {
  static constexpr int kPerLane = 8, kLength = kPerLane * kWarp;

  uint32_t rows[kPerLane];
  uint32_t alive = 0;  // bit i: rows[i] exists and is not masked

  // From position `first`. Past `end`, which is above 0, it repeats the last row.
  __device__ RowRun(const Lists& lists, const bool* mask, int64_t first, int64_t end) {
    const auto start = static_cast<uint32_t>(min(first, end - 1));
    const int last = static_cast<int>(min(end - start, int64_t{kLength})) - 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int own = i * kWarp + lane_id();
      rows[i] = lists.row_at(start + min(own, last));
      alive |= first < end && own <= last && (mask == nullptr || mask[rows[i]]) ? 1u << i : 0;
    }
  }

  __device__ static unsigned count(uint32_t chosen) {
    return __reduce_add_sync(kAllLanes, __popc(chosen));
  }

  // By the whole warp: put(place, row) for the rows in `chosen`, in order, from place `next`.
  template <class Put>
  __device__ void list(uint32_t chosen, unsigned next, const Put& put) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned lanes = __ballot_sync(kAllLanes, chosen >> i & 1);
      if (chosen >> i & 1) put(next + __popc(lanes & ((1u << lane_id()) - 1)), rows[i]);
      next += __popc(lanes);
    }
  }
};

}  // namespace torchpq::cuda
