// The exact scan tests a stretch of rows first, so that it scores only those that pass.
#pragma once

#include "kernels/cuda/filter/row_run.cuh"

namespace torchpq::cuda {

// Each thread keeps a bit for each of its rows. All methods are called by the whole block.
struct Sieve {
  static constexpr int kPerThread = 32, kQueueRows = 2048;

  uint32_t bits;
  int before;  // the passing rows of the threads before this one
  int total;

  __device__ __noinline__ static Sieve of(const Problem& problem, int64_t query, RowRange stretch) {
    uint32_t bits = 0;
#pragma unroll 1
    for (int bit = 0; bit < kPerThread && stretch.begin + offset(bit) - lane_id() < stretch.end;
         bit += RowRun::kPerLane) {
      const RowRun run(problem.lists, problem.mask, stretch.begin + offset(bit) - lane_id(),
                       stretch.end);
      bits |= problem.conditions.passing(problem.first_query + query, run.rows, run.alive) << bit;
    }
    const auto [through, total] = sum_through_thread(__popc(bits));
    return {bits, static_cast<int>(through) - __popc(bits), static_cast<int>(total)};
  }

  // So that the passing rows arrive while the scorer enters their list.
  template <class Scorer>
  __device__ void send_for(int64_t first, const Scorer& scorer) const {
#pragma unroll 1
    for (uint32_t left = bits; left != 0; left &= left - 1)
      scorer.send_for(static_cast<uint32_t>(first) + offset(__ffs(left) - 1));
  }

  // Queues passing rows from the `done`-th on, and counts them. `first` starts the stretch.
  __device__ int fill(const Lists& lists, int64_t first, int done, uint32_t* queue) const {
    int place = before - done;
#pragma unroll 1
    for (uint32_t left = place > -kPerThread ? bits : 0; left != 0 && place < kQueueRows;
         left &= left - 1, ++place) {
      if (place >= 0)
        queue[place] = lists.row_at(static_cast<uint32_t>(first) + offset(__ffs(left) - 1));
    }
    __syncthreads();
    return min(total - done, kQueueRows);
  }

  // The start of the first condition's column.
  __device__ static void prefetch(const Problem& problem, RowRange rows) {
    if (problem.conditions.count == 0 || problem.lists.picks != nullptr) return;
    const RowTest& test = problem.conditions.tests[0];
    const int64_t row = rows.begin + 16 * threadIdx.x;
    if (row < rows.end)
      prefetch_to_l2(static_cast<const char*>(test.column) + row * (test.is_float ? 4 : 8));
  }

 private:
  // The warps take runs in turn.
  __device__ static int offset(int bit) {
    return (bit / RowRun::kPerLane * blockDim.x + warp_id() * kWarp) * RowRun::kPerLane +
           bit % RowRun::kPerLane * kWarp + lane_id();
  }
};

}  // namespace torchpq::cuda
