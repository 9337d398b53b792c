// The bounded scan's work: (query, list) pairs grouped by list, and cut into items of one tile of
// pairs by one chunk of rows.
#pragma once

#include "kernels/cuda/search/plan.cuh"

namespace torchpq::cuda {

// All arrays are null for a flat search, where pair i is query i.
struct Grouping {
  unsigned* list_pairs;    // (lists), zeroed: how many pairs each list has
  int* pair_places;        // (pairs): the place of each in its list; -1 if skipped or repeated
  int* first_pair;         // (lists + 1)
  int* order;              // (pairs): grouped by list, in no fixed order within one
  int64_t* first_item[2];  // (lists + 1), for the sample pass and the full pass

  __device__ bool takes_part(int pair) const { return order == nullptr || pair_places[pair] >= 0; }

  // Called once for each pair that takes part, by the kernel that prepares its vector.
  __device__ void place(int pair, int64_t list) const {
    if (order != nullptr) order[first_pair[list] + pair_places[pair]] = pair;
  }
};

// Fills everything but `order`, for the problem's queries.
void group_pairs(CudaContext& context, const Problem& problem, const BoundedPlan& plan,
                 const Grouping& grouping);

struct Item {
  int list;  // -1 once the work is done
  int first_pair, pairs;
  int list_begin, list_end;  // rows
  int first_tile, end_tile;  // of kTileRows sampled rows, counted from the list's start
};

struct Schedule {
  int tile_queries;
  int chunk_tiles;
  int shift;  // one row in 2^shift is seen

  __host__ __device__ Schedule(const BoundedPlan& plan, bool sample)
      : tile_queries(plan.tile_queries),
        chunk_tiles(plan.chunk_rows / kTileRows),
        shift(sample ? plan.sample_shift : 0) {}

  __device__ int row_tiles(RowRange rows) const {
    return static_cast<int>((rows.size() + (int64_t{kTileRows} << shift) - 1) >> shift >> 5);
  }

  __device__ int64_t items(int pairs, RowRange rows) const {
    return int64_t{ceil_div(pairs, tile_queries)} * ceil_div(row_tiles(rows), chunk_tiles);
  }

  // Item `index` of one list. Neighbours share their rows, which keeps those in the cache.
  __device__ Item item(int list, int64_t index, int first_pair, int pairs, RowRange rows) const {
    if (index >= items(pairs, rows)) return {-1};
    const int query_tiles = ceil_div(pairs, tile_queries), tiles = row_tiles(rows);
    const int chunk = static_cast<int>(index / query_tiles);
    const int skipped = static_cast<int>(index - int64_t{chunk} * query_tiles) * tile_queries;
    const int length = ceil_div(tiles, ceil_div(tiles, chunk_tiles));
    return {list,
            first_pair + skipped,
            min(pairs - skipped, tile_queries),
            static_cast<int>(rows.begin),
            static_cast<int>(rows.end),
            chunk * length,
            min(tiles, (chunk + 1) * length)};
  }

  // The row seen at a position of a list; past list_end if none. The jitter keeps a period in the
  // data from biasing the sample.
  __device__ uint32_t row_at(const Item& item, int position) const {
    const uint32_t first = item.list_begin + (static_cast<uint32_t>(position) << shift);
    return first + __funnelshift_l(first * 0x9e3779b1u, 0, shift);
  }
};

// By a whole warp, which searches the prefix sums 32 ways at a time.
__device__ inline Item find_item(const Problem& problem, const Grouping& grouping,
                                 const Schedule& schedule, bool sample, int64_t index) {
  const Lists& lists = problem.lists;
  if (lists.flat())
    return schedule.item(0, index, 0, static_cast<int>(problem.queries), {0, lists.rows});
  const int64_t* first_item = sample ? grouping.first_item[0] : grouping.first_item[1];
  const int count = static_cast<int>(lists.count);
  int list = 0;
  for (int stride = 1 << (31 - __clz(max(count - 1, 1))) / 5 * 5; stride > 0; stride /= kWarp) {
    const int own = list + lane_id() * stride;
    list +=
        (__popc(__ballot_sync(kAllLanes, own < count && first_item[own] <= index)) - 1) * stride;
  }
  const int first_pair = grouping.first_pair[list];
  return schedule.item(list, index - first_item[list], first_pair,
                       grouping.first_pair[list + 1] - first_pair, lists.rows_of(list));
}

}  // namespace torchpq::cuda
