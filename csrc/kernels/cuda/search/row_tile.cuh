// A tile of a list's rows, decoded into shared memory for the tensor cores.
#pragma once

#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

struct RowTile {
  const Problem& problem;
  const BoundedPlan& plan;
  const Item& item;
  int begin;  // a position of the item
  int rows;   // a size that can be multiplied

  __device__ RowTile(const Problem& problem, const BoundedPlan& plan, const Item& item, int begin,
                     int most_rows)
      : problem(problem),
        plan(plan),
        item(item),
        begin(begin),
        rows(min(most_rows, round_up(item.end - begin, item.end - begin <= 32 ? 16 : 64))) {}

  // This lane's mask of the rows that exist and are allowed, after decode() and a barrier.
  __device__ static TileMask real_rows() { return masks()[lane_id() % 4]; }

  // By the whole block. Lane 8c + r of a warp makes chunk c of each step of rows r and r + 8.
  template <class Bound, class Decoder>
  __device__ void decode(const Decoder& decoder, const Bound& bound) const {
    const int part = lane_id() / 8, stride = blockDim.x / 2;
    const auto chunk = [&](int step) { return 4 * min(step, plan.steps - 1) + part; };
    decltype(decoder.fetch(0, 0)) fetched[kStageSteps][2];
    const auto fetch = [&](int first, int step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = stored_row(begin + first + 8 * i);
#pragma unroll
        for (int j = 0; j < kStageSteps; ++j) fetched[j][i] = decoder.fetch(row, chunk(step + j));
      }
    };
    fetch(16 * warp_id() + lane_id() % 8, 0);
#pragma unroll 1
    for (int first = 16 * warp_id() + lane_id() % 8; first < rows; first += stride) {
      uint4* column = dynamic_shared<uint4>() + first;
      const bool real[] = {is_real(first), is_real(first + 8)};
      float squares[2] = {};
#pragma unroll 1
      for (int step = 0; step < plan.steps; step += kStageSteps) {
        uint4 decoded[2 * kStageSteps];
#pragma unroll
        for (int j = 0; j < 2 * kStageSteps; ++j)
          decoded[j] = decoder.decode(fetched[j / 2][j % 2], chunk(step + j / 2));
        const bool wraps = step + kStageSteps >= plan.steps;
        fetch(wraps ? first + stride : first, wraps ? 0 : step + kStageSteps);
#pragma unroll
        for (int j = 0; j < 2 * kStageSteps; ++j) {
          const float added = Bound::squares(decoded[j]);
          squares[j % 2] += step + j / 2 < plan.steps ? added : 0;
          column[(1 + chunk(step + j / 2)) * rows + 8 * (j % 2)] = decoded[j];
        }
      }
      for (int i = 0; i < 2; ++i) {
        for (const int lanes : {8, 16}) squares[i] += __shfl_xor_sync(kAllLanes, squares[i], lanes);
        if (part == 0)
          column[8 * i] = bound.row_term(squares[i], item.row_at(begin + first + 8 * i), real[i]);
      }
    }
    if (warp_id() < 4) {
      const TileMask low = __ballot_sync(kAllLanes, is_real(index_of_bit(lane_id(), warp_id())));
      const TileMask high =
          __ballot_sync(kAllLanes, is_real(index_of_bit(kWarp + lane_id(), warp_id())));
      if (lane_id() == 0) masks()[warp_id()] = high << 32 | low;
    }
    publish_tile();
  }

  template <class Rows>
  __device__ void prefetch_next(const Rows& source) const {
    for (int i = begin + rows + threadIdx.x; i < min(begin + 2 * rows, item.end); i += blockDim.x) {
      if (problem.lists.picks == nullptr) source.prefetch(stored_row(i));
    }
  }

  // Positions past the list's end repeat its last row.
  __device__ int stored_row(int position) const {
    return problem.lists.row_at(min(item.row_at(position), item.list_end - 1));
  }

 private:
  __device__ static TileMask* masks() {
    __shared__ TileMask of_lane[4];
    return of_lane;
  }

  __device__ bool is_real(int index) const {
    const int row = item.row_at(begin + index);
    return row < item.list_end && problem.allows(row);
  }
};

}  // namespace torchpq::cuda
