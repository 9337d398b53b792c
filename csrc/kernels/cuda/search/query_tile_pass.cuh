// The full pass for rows of one stage. A block keeps a tile of a list's queries in shared memory,
// and each warpgroup decodes 64 rows at a time straight into its registers. Nothing waits at a
// barrier within an item, so some warpgroups multiply while the others decode or emit.
#pragma once

#include "kernels/cuda/search/query_tile.cuh"

namespace torchpq::cuda {

// The operands of a lane's two rows. Returns that of their terms.
template <int kSteps, class Decoder, class Bound>
__device__ uint4 decode_rows(const Decoder& decoder, const Bound& bound, const Lists& lists,
                             const int (&positions)[2], Stage& operands) {
  // t never changes, so the compiler would work out every decoder's offsets from it once, before
  // the loop over rows, and spill them for lack of registers. pin() hides that it is constant.
  int t = lane_id() % 4;
  pin(t);
  __builtin_assume(t >= 0 && t < 4);

  const uint32_t rows[] = {lists.row_at(positions[0]), lists.row_at(positions[1])};
  decltype(decoder.fetch(0, 0)) fetched[2 * kSteps];
  uint4 chunks[2 * kSteps];
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i)
    fetched[i] = decoder.fetch(static_cast<int>(rows[i % 2]), i / 2 * 4 + t);
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) chunks[i] = decoder.decode(fetched[i], i / 2 * 4 + t);
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) squares[i % 2] += Bound::squares(chunks[i]);
#pragma unroll
  for (int i = 0; i < 2 * kSteps; i += 2) set_step(operands + i, chunks[i], chunks[i + 1]);
  return term_operand(bound.row_term(sum_over_lanes(squares[0], 4), positions[0], true),
                      bound.row_term(sum_over_lanes(squares[1], 4), positions[1], true));
}

// Positions past the list's end repeat its last row.
template <int kSteps, class Rows, class Bound>
__device__ void multiply_rows(const Problem& problem, const Rows& source, const Bound& bound,
                              const QueryTile& tile) {
  constexpr int kStride = kQueryTileThreads / kWarp * 16;
  const Item& item = tile.item;
  const int pairs = uniform(item.end_pair - item.first_pair),
            height = uniform(item.end - item.begin),
            first_row = uniform(item.list_begin + item.begin),
            last_row = uniform(item.list_end - 1);
  HitQueue queue(problem, tile);
#pragma unroll 1
  for (int first = uniform(warp_id() * 16); first / kOperandVectors * kOperandVectors < height;
       first += kStride) {
    const int own = first + lane_id() / 4;
    const int rows[] = {min(first_row + own, last_row), min(first_row + own + 8, last_row)};
    source.prefetch(min(first_row + own + kStride + lane_id() % 2 * 8, last_row));
    const bool allowed[] = {problem.allows(rows[0]), problem.allows(rows[1])};
    Stage operands;
    uint4 terms;
    source.with_decoder([&](const auto& decoder) {
      terms = decode_rows<kSteps>(decoder, bound, problem.lists, rows, operands);
    });
#pragma unroll 1
    for (int query = 0; query < pairs; query += kQueriesAtOnce) {
      TileMask hits;
      with_size<16, 32, 64, 96, kQueriesAtOnce>(pairs - query, [&](auto size) {
        typename Bound::Sum sums[size / 2];
        multiply_first_stage<Bound>(sums, terms, operands, kSteps, tile.chunks().from(query));
        const TileMask upper = hits_of(sums, 0), lower = hits_of(sums, 1);
        hits = (allowed[0] ? upper : 0) | (allowed[1] ? lower << 32 : 0);
      });
      queue.push(hits, own, query);
    }
  }
  queue.flush();
}

template <class Rows, class Bound>
__global__ void __launch_bounds__(kQueryTileThreads, 1)
    query_tile_kernel(const __grid_constant__ ProductPass pass, Rows rows,
                      const __grid_constant__ Bound bound) {
  const BoundedPlan& plan = pass.workspace.plan;
  const int offset = plan.query_tiles.table_offset;
  uint4* table = offset > 0 ? dynamic_shared<uint4>() + offset / 16 : nullptr;
  ItemWalk walk(pass);
  rows.open();
  for (int last_zone = -1; walk.next();) {
    const QueryTile tile = walk.start(rows);
    const int list = uniform(tile.item.list), zone = pass.problem.lists.flat() ? list : 0;
    rows.enter(list, table, zone != last_zone);
    last_zone = zone;
    walk.load(tile, bound);
    with_size<1, 2, 3, kStageSteps>(
        plan.steps, [&](auto steps) { multiply_rows<steps>(pass.problem, rows, bound, tile); });
  }
}

}  // namespace torchpq::cuda
