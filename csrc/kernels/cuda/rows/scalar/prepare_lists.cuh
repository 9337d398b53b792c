// What the pass over the tensor cores needs of each probed list, worked out once. That pass then
// waits for one load where it would wait for a chain of ten.
#pragma once

#include "kernels/cuda/rows/scalar/integer_scan.cuh"

namespace torchpq::cuda {

// By a whole warp, like the next.
__device__ inline void round_offset(const IntegerBatch& batch, int list) {
  const float* centroid = batch.queries.at(0, list).centroid;
  const int dim = centroid != nullptr ? batch.queries.dim : 0,
            padded = batch.plan.steps * kStepBytes;
  const float* leader =
      batch.zones.are_several() ? batch.zones.leader(batch.zones.of_vector[list]) : nullptr;
  const auto value = [&](int i) { return i < dim ? centroid[i] - batch.centre(leader, i) : 0; };
  float largest = 0x1p-60f, squares = 0;
#pragma unroll 4
  for (int i = lane_id(); i < dim; i += kWarp) {
    largest = fmaxf(largest, fabsf(value(i)));
    squares = fmaf(value(i), value(i), squares);
  }
  const float step = max_over_warp(largest) / 127, levels = 1 / step;
  squares = sum_over_lanes(squares, kWarp);

  auto* offset = reinterpret_cast<Offset*>(batch.offsets + list * Offset::chunks(batch.plan.steps));
  if (lane_id() == 0) *offset = {step, squares, sqrtf(squares) * 1.001f + 0x1p-56f};
  auto* coarse = reinterpret_cast<int8_t*>(offset + 1);
#pragma unroll 4
  for (int i = lane_id(); i < padded; i += kWarp) {
    const float scaled = value(i) * levels, whole = rintf(scaled);
    coarse[i] = __float2int_rn(whole);
    coarse[padded + i] = __float2int_rn((scaled - whole) * Offset::kFineLevels);
  }
}

__device__ inline void prepare_list(const IntegerBatch& batch, int list) {
  const Lists& lists = batch.problem.lists;
  if (!lists.flat()) {
    const Grouping& grouping = batch.grouping;
    const int64_t first = grouping.first_item[0][list], end = grouping.first_item[0][list + 1];
    const int first_pair = grouping.first_pair[list],
              pairs = grouping.first_pair[list + 1] - first_pair;
    const RowRange rows = lists.rows_of(list);
    if (first == end) return;
    for (int64_t index = first + lane_id(); index < min(end, batch.plan.items); index += kWarp)
      batch.items[index] = list_item(batch.plan.pass, list, index - first, first_pair, pairs, rows);
  }
  round_offset(batch, list);
}

}  // namespace torchpq::cuda
