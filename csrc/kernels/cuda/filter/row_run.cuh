// A warp's run of neighbouring rows, which it tests together.
#pragma once

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

struct RowRun {
  static constexpr int kPerLane = 8, kLength = kPerLane * kWarp;

  uint32_t rows[kPerLane];
  uint32_t alive = 0;  // bit i: rows[i] exists and is not masked

  // From position `first`, which is before `end`.
  __device__ RowRun(const Lists& lists, const bool* mask, int64_t first, int64_t end) {
    const int last = static_cast<int>(min(end - first, int64_t{kLength})) - 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int own = i * kWarp + lane_id();
      rows[i] = lists.row_at(static_cast<uint32_t>(first) + min(own, last));
      alive |= own <= last && (mask == nullptr || mask[rows[i]]) ? 1u << i : 0;
    }
  }

  // By the whole warp. Claims places for the rows in `chosen`, and calls put(place, row) for each.
  template <class Put>
  __device__ void append(uint32_t chosen, unsigned* count, const Put& put) const {
    const unsigned total = __reduce_add_sync(kAllLanes, __popc(chosen));
    if (total == 0) return;
    unsigned next = from_lane(lane_id() == 0 ? atomicAdd(count, total) : 0, 0);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned lanes = __ballot_sync(kAllLanes, chosen >> i & 1);
      if (chosen >> i & 1) put(next + __popc(lanes & ((1u << lane_id()) - 1)), rows[i]);
      next += __popc(lanes);
    }
  }
};

// By a whole block, whose warps take turns.
template <class Body>
__device__ void for_runs(const Lists& lists, const bool* mask, RowRange positions, const Body& body) {
#pragma unroll 1
  for (int64_t first = positions.begin + warp_id() * RowRun::kLength; first < positions.end;
       first += blockDim.x * RowRun::kPerLane)
    body(RowRun(lists, mask, first, positions.end));
}

}  // namespace torchpq::cuda
