// Between the two passes: each query's threshold, and from it the start of each of its pairs.
#pragma once

#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

// The rank-th best grade in a query's slots, or kNoGrade. By a whole warp.
template <int kSlots>
__device__ Grade nth_slot(const Grade* slots, int rank) {
  Grade own[kSlots / kWarp];
  for (int i = 0; i < kSlots / kWarp; ++i) own[i] = slots[i * kWarp + lane_id()];
  // Raises a floor under the complements, bit by bit, for as long as `rank` of them reach it.
  // It starts as the leading bits that all share.
  Grade any = 0, all = ~Grade{0};
  for (const Grade value : own) any |= value, all &= value;
  Grade floor = __reduce_and_sync(kAllLanes, all);
  const Grade differing = __reduce_or_sync(kAllLanes, any) ^ floor;
  floor &= ~(0xffffffffull >> __clz(differing));
#pragma unroll 1
  for (Grade bit = 0x80000000ull >> __clz(differing); bit != 0; bit /= 2) {
    int reaching = 0;
    for (const Grade value : own) reaching += value >= (floor | bit);
    reaching = __reduce_add_sync(kAllLanes, reaching);
    if (reaching >= rank) floor |= bit;
    if (reaching == rank) break;
  }
  Grade least = ~Grade{0};
  for (const Grade value : own) least = value >= floor ? min(least, value) : least;
  return floor == 0 ? kNoGrade : ~__reduce_min_sync(kAllLanes, least);
}

// A warp a query.
template <class Bound>
__global__ void set_thresholds_kernel(const __grid_constant__ Problem batch,
                                      const __grid_constant__ Workspace workspace,
                                      const __grid_constant__ Bound bound) {
  const int query = static_cast<int>(grid_thread() / kWarp),
            nprobe = static_cast<int>(batch.lists.nprobe);
  if (query >= batch.queries) return;
  const BoundedPlan& plan = workspace.plan;
  const auto each_place = [&](const auto& body) {
#pragma unroll 1
    for (int pair = query * nprobe + lane_id();
         pair < query * nprobe + batch.lists.probes_of(query); pair += kWarp) {
      const int place = workspace.grouping.place(pair, batch.lists.probed(pair));
      if (place >= 0) body(place, workspace.terms[place]);
    }
  };
  Grade sampled;
  with_size<kWarp, 64, 128, 256, 512, 1024, kMostSlots>(plan.slots, [&](auto count) {
    const Grade* slots = workspace.slots + int64_t{query} * count;
    if constexpr (count == kWarp) {
      sampled = nth_in_warp(~slots[lane_id()], plan.sample_rank);
    } else {
      sampled = nth_slot<count>(slots, plan.sample_rank);
    }
  });
  // Slots do not say which pair they came from. The least margin of any is ample in practice, and
  // one too small only leaves the query unsettled.
  Grade threshold = kNoGrade;
  each_place(
      [&](int, float4 terms) { threshold = min(threshold, bound.threshold(terms, sampled)); });
  threshold = sampled == kNoGrade ? kNoGrade : __reduce_min_sync(kAllLanes, threshold);

  const bool is_done = batch.has_gathered(query);
  if (lane_id() == 0) workspace.thresholds[query] = is_done ? kNoGrade : threshold;
  each_place([&](int place, float4 terms) {
    workspace.entries[place].start =
        is_done ? Bound::kHopelessStart : bound.start(terms, threshold);
  });
}

}  // namespace torchpq::cuda
