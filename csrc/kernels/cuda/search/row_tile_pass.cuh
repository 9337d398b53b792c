// A pass in which a block decodes a tile of a list's rows into shared memory, and streams the
// list's queries past it. It takes rows of any width, and every sample: each lane's sums are of two
// queries, so their best need no exchange between lanes.
#pragma once

#include "kernels/cuda/search/query_stream.cuh"
#include "kernels/cuda/search/row_tile.cuh"

namespace torchpq::cuda {

// Of the rows marked for each of the lane's two queries, keeps those that pass its conditions.
__device__ inline void keep_passing(const RowTile& tile, const QueryStream& queries,
                                    TileMask (&marked)[2]) {
#pragma unroll 1
  for (TileMask upper = marked[0], lower = marked[1]; (upper | lower) != 0;) {
    const bool h = upper == 0;
    const int bit = __ffsll(h ? lower : upper) - 1;
    upper &= upper - 1, lower &= lower - h;
    const int row = tile.stored_row(tile.begin + index_of_bit(bit, lane_id() % 4));
    if (tile.problem.passes(h ? queries.entry(1).query : queries.entry(0).query, row)) continue;
    marked[0] ^= TileMask{!h} << bit, marked[1] ^= TileMask{h} << bit;
  }
}

// A lane's hits of one tile. Their places are claimed at once and written a tile later, when the
// atomics have answered.
class Hits {
 public:
  template <class Sums>
  __device__ void claim(const Workspace& workspace, const RowTile& tile, const Sums& sums,
                        const QueryStream& queries) {
    for (int h = 0; h < 2; ++h)
      rows_[h] = hits_of(sums, h) & (queries.real(h) ? RowTile::real_rows() : 0);
    if (tile.problem.conditions.count > 0) keep_passing(tile, queries, rows_);
    for (int h = 0; h < 2; ++h) {
      queries_[h] = queries.entry(h).query;
      if (rows_[h] != 0)
        places_[h] = atomicAdd(workspace.candidates.count(queries_[h]), __popcll(rows_[h]));
    }
  }

  __device__ void write(const Workspace& workspace, const RowTile& tile) {
    const unsigned capacity = workspace.plan.capacity;
    for (int h = 0; h < 2; ++h) {
      for (; rows_[h] != 0 && places_[h] < capacity; rows_[h] &= rows_[h] - 1) {
        const int row = tile.problem.lists.row_at(
            tile.item.list_begin + tile.begin + index_of_bit(__ffsll(rows_[h]) - 1, lane_id() % 4));
        workspace.candidates.rows[queries_[h] * capacity + places_[h]++] = {row, tile.item.list};
      }
    }
  }

 private:
  TileMask rows_[2] = {};
  int queries_[2];
  unsigned places_[2];
};

// atomicMax if `wanted`, without the branch that would keep neighbouring ones from overlapping.
__device__ inline void keep_largest(Grade* slot, Grade value, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.max.u32 [%0], %1;}" ::"l"(slot),
               "r"(value), "r"(int{wanted}));
}

// Keeps the best merit of each group of up to eight rows, by a maximum into one of the query's
// slots. Different slots thus hold different rows, and the j-th best slot is no better than the
// j-th best sampled row. The slot is a hash of the list and the group's place in it, which spreads
// groups evenly and does not depend on which block comes first.
//
// A group whose best row fails the query's conditions is left out. Few groups hold two of the best.
template <class Bound, class Sum, int kSums>
__device__ void record_best(const ProductPass& pass, const Bound& bound, const Sum (&sums)[kSums],
                            const QueryStream& queries, const RowTile& tile) {
  constexpr int kGroupSums = std::min(kSums, 16), kGroups = kSums / kGroupSums;
  const int slots = pass.workspace.plan.slots;
  const uint32_t first_slot =
      (tile.item.list * 0x9e3779b1u >> 23) * 4 + tile.begin / kGroupSums * 2 + lane_id() % 4;
  Sum best[2][kGroups];
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    Sum& of_group = best[i / 2 % 2][i / kGroupSums];
    of_group = max(i % kGroupSums < 4 ? Bound::kNoMerit : of_group, max(sums[i], sums[i + 1]));
  }
  TileMask leaders[2] = {~TileMask{0}, ~TileMask{0}};  // a byte for each group
  if (pass.problem.conditions.count > 0) {
    leaders[0] = leaders[1] = 0;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int h = i / 2 % 2;
      leaders[h] |= TileMask{sums[i] == best[h][i / kGroupSums]} << (i / 4 * 2 + i % 2);
    }
    keep_passing(tile, queries, leaders);
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    Grade* own = pass.workspace.slots + queries.entry(h).query * slots;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      keep_largest(own + ((first_slot + group * 4) & (slots - 1)),
                   ~bound.sample_grade(best[h][group]),
                   queries.real(h) && best[h][group] > Bound::kNoMerit &&
                       (leaders[h] >> 8 * group & 0xff) != 0);
    }
  }
}

template <int kRows, bool kIsLight, class Bound>
__device__ void multiply_tile(const ProductPass& pass, const Bound& bound, const RowTile& tile,
                              QueryStream& queries) {
  const Workspace& workspace = pass.workspace;
  const int steps = workspace.plan.steps;
  const auto chunks = TileChunks::at(dynamic_shared<uint4>(), kRows);
  Hits hits;
#pragma unroll 1
  for (; !queries.done(); queries.end_tile()) {
    typename Bound::Sum sums[kRows / 2];
    Stage operands;
    queries.take(0, operands);
    const uint4 terms =
        term_operand(bound.query_term(queries.entry(0)), bound.query_term(queries.entry(1)));
    multiply_first_stage<Bound>(sums, terms, operands, steps, chunks);
#pragma unroll 1
    for (int step = kStageSteps; step < steps; step += kStageSteps) {
      queries.take(step, operands);
      multiply_later_stage<Bound>(sums, operands, step, steps, chunks);
    }
    queries.look_ahead();
    if (kIsLight || pass.sample) {
      bound.weigh(sums, dynamic_shared<uint4>());
      record_best(pass, bound, sums, queries, tile);
    } else {
      hits.write(workspace, tile);
      hits.claim(workspace, tile, sums, queries);
    }
  }
  hits.write(workspace, tile);
}

template <class Rows, class Bound, bool kIsLight>
__global__ void __launch_bounds__((kIsLight ? 3 : 2) * kWarpgroup, 1)
    row_tile_kernel(const __grid_constant__ ProductPass pass, Rows rows,
                    const __grid_constant__ Bound bound) {
  __shared__ int64_t next_item;
  const Workspace& workspace = pass.workspace;
  const BoundedPlan& plan = workspace.plan;
  const int most_rows = plan.row_tiles[pass.sample].rows;
  rows.open();
  for (int64_t index = blockIdx.x;; index = next_item) {
    const Item item = find_item(pass.problem, workspace.grouping, pass.sample, index);
    if (item.list < 0) return;
    rows.enter(item.list, nullptr, false);
    int64_t taken = 0;
    if (threadIdx.x == 0) taken = atomicAdd(&workspace.items_taken[pass.sample], 1);
    for (int begin = item.begin; begin < item.end; begin += most_rows) {
      const RowTile tile(pass.problem, plan, item, begin, most_rows);
      QueryStream queries(workspace, item);
      rows.with_decoder([&](const auto& decoder) { tile.decode(decoder, bound); });
      tile.prefetch_next(rows);
      __syncthreads();
      if (threadIdx.x == 0) next_item = gridDim.x + taken;
      const auto multiply = [&](auto size) {
        multiply_tile<size, kIsLight>(pass, bound, tile, queries);
      };
      if constexpr (kIsLight)
        with_size<16, 32, 64, kMostLightRows>(tile.rows, multiply);
      else
        with_size<16, 32, 64, 128, 192, kMostTileRows>(tile.rows, multiply);
      __syncthreads();
    }
  }
}

}  // namespace torchpq::cuda
