// The full pass for wide rows and few queries, where decoding is most of the work and its table
// fits no cache. The table passes through shared memory in slices, and each serves a whole sweep of
// rows, whose sums stay in registers. The queries are a tile of query_tile.cuh.
//
// Rows must also have table_of(list), and decode_from(table) for a part that starts at a step.
#pragma once

#include "kernels/cuda/search/query_tile.cuh"

namespace torchpq::cuda {

// Two slices in shared memory: one is read while the next arrives. All calls are by a whole block.
class TableSlices {
 public:
  __device__ TableSlices(const BoundedPlan& plan, const uint4* table) : plan_(plan), table_(table) {
    send_for(0);
  }

  // Waits for the slice that was sent for, and sends for that of step `next` unless it is -1.
  __device__ const uint4* take(int next) {
    __pipeline_wait_prior(0);
    __syncthreads();
    const uint4* arrived = memory();
    half_ ^= 1;
    if (next >= 0) send_for(next);
    return arrived;
  }

 private:
  __device__ int step_chunks() const { return plan_.query_tiles.slice_bytes / (16 * kSliceSteps); }
  __device__ uint4* memory() const {
    const QueryTiles& tiles = plan_.query_tiles;
    return dynamic_shared<uint4>() + (tiles.table_offset + half_ * tiles.slice_bytes) / 16;
  }

  __device__ void send_for(int step) const {
    const uint4* from = table_ + step * step_chunks();
    const int chunks = min(kSliceSteps, plan_.steps - step) * step_chunks();
#pragma unroll 4
    for (int i = threadIdx.x; i < chunks; i += kQueryTileThreads)
      __pipeline_memcpy_async(memory() + i, from + i, 16);
    __pipeline_commit();
  }

  const BoundedPlan& plan_;
  const uint4* table_;
  int half_ = 0;
};

// A warp's 16 rows against kQueries queries. Positions past the list's end repeat its last row.
template <int kQueries, class Decoder, class Bound>
class RowBand {
 public:
  __device__ RowBand(const Lists& lists, const QueryTile& tile, int first)
      : tile_(tile),
        own_(first + lane_id() / 4),
        is_used_(
            uniform(first / kOperandVectors * kOperandVectors < tile.item.end - tile.item.begin)) {
    for (int h = 0; h < 2; ++h) rows_[h] = lists.row_at(position(h));
  }

  __device__ void fetch(const Decoder& decoder, int step) {
#pragma unroll
    for (int i = 0; i < 2 * kSliceSteps; ++i)
      fetched_[i] = decoder.fetch(rows_[i % 2], 4 * min(step + i / 2, steps() - 1) + lane_id() % 4);
  }

  // Multiplies the slice that starts at `step`, and fetches the codes of the next.
  __device__ void add_slice(const Decoder& decoder, int step) {
    if (!is_used_) return;
    const int count = min(steps() - step, kSliceSteps);
    Stage operands;
#pragma unroll
    for (int i = 0; i < kSliceSteps; ++i) {
      uint4 chunks[2];
      for (int h = 0; h < 2; ++h) {
        chunks[h] = decoder.decode(fetched_[2 * i + h], 4 * min(i, count - 1) + lane_id() % 4);
        squares_[h] += i < count ? Bound::squares(chunks[h]) : 0;
      }
      set_step(operands + 2 * i, chunks[0], chunks[1]);
    }
    fetch(decoder, step + kSliceSteps);
    __builtin_assume(count <= kSliceSteps);
    multiply_later_stage<Bound>(sums_, operands, step, step + count, tile_.chunks());
  }

  // The terms come last, as only now are the rows' lengths known.
  __device__ void finish(const Problem& problem, const Bound& bound, HitQueue& queue) {
    if (!is_used_) return;
    const auto term = [&](int h) {
      return bound.row_term(sum_over_lanes(squares_[h], 4), position(h), true);
    };
    const uint4 terms = term_operand(term(0), term(1));
#pragma unroll
    for (int i = 0; i < kQueries / 2; i += 4)
      mma<Bound::kTermOperands>(sums_ + i, terms, tile_.term_words()[8 * i + lane_id()], 0);
    const auto hits = [&](int h) { return problem.allows(position(h)) ? hits_of(sums_, h) : 0; };
    queue.push(hits(0) | hits(1) << 32, own_, 0);
  }

 private:
  __device__ int steps() const { return tile_.workspace.plan.steps; }
  __device__ int position(int h) const {
    const Item& item = tile_.item;
    return min(item.list_begin + item.begin + own_ + 8 * h, item.list_end - 1);
  }

  const QueryTile& tile_;
  int own_;
  bool is_used_;
  int rows_[2];
  decltype(std::declval<Decoder>().fetch(0, 0)) fetched_[2 * kSliceSteps];
  float squares_[2] = {};
  typename Bound::Sum sums_[kQueries / 2] = {};
};

template <int kQueries, class Rows, class Decoder, class Bound>
__device__ __forceinline__ void sweep_rows(const Problem& problem, Rows& rows,
                                           const Decoder& decoder, const Bound& bound,
                                           const QueryTile& tile, TableSlices& slices) {
  const Item& item = tile.item;
  const int height = item.end - item.begin, steps = tile.workspace.plan.steps;
  HitQueue queue(problem, tile);
#pragma unroll 1
  for (int first = 0; first < height; first += kSweepRows) {
    RowBand<kQueries, Decoder, Bound> upper(problem.lists, tile, first + 16 * warp_id()),
        lower(problem.lists, tile, first + kSweepRows / 2 + 16 * warp_id());
    upper.fetch(decoder, 0), lower.fetch(decoder, 0);
#pragma unroll 1
    for (int step = 0; step < steps; step += kSliceSteps) {
      const int after_sweep = first + kSweepRows < height ? 0 : -1;
      rows.decode_from(slices.take(step + kSliceSteps < steps ? step + kSliceSteps : after_sweep));
      upper.add_slice(decoder, step), lower.add_slice(decoder, step);
    }
    if (first + kSweepRows + threadIdx.x < height && problem.lists.picks == nullptr)
      rows.prefetch(item.row_at(item.begin + first + kSweepRows + threadIdx.x));
    upper.finish(problem, bound, queue), lower.finish(problem, bound, queue);
  }
  queue.flush();
}

template <class Rows, class Bound>
__global__ void __launch_bounds__(kQueryTileThreads, 1)
    sliced_kernel(const __grid_constant__ ProductPass pass, Rows rows,
                  const __grid_constant__ Bound bound) {
  ItemWalk walk(pass);
  rows.open();
  while (walk.next()) {
    const QueryTile tile = walk.start(rows);
    TableSlices slices(pass.workspace.plan, rows.table_of(tile.item.list));
    walk.load(tile, bound);
    const bool are_few = uniform(tile.item.end_pair - tile.item.first_pair) <= kQueryGranule;
    // A call would keep the products from overlapping.
    rows.with_decoder([&](const auto& decoder) __attribute__((always_inline)) {
      if (are_few)
        return sweep_rows<kQueryGranule>(pass.problem, rows, decoder, bound, tile, slices);
      sweep_rows<kMostSlicedQueries>(pass.problem, rows, decoder, bound, tile, slices);
    });
  }
}

}  // namespace torchpq::cuda
