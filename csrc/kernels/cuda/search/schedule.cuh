// The bounded scan's work: (query, list) pairs grouped by list, and cut into items.
#pragma once

#include "kernels/cuda/search/arena.cuh"
#include "kernels/cuda/search/plan.cuh"

namespace torchpq::cuda {

// All arrays are null for a flat search without zones, where pair i is query i and stays in place.
struct Grouping {
  Pass passes[2];
  unsigned* list_pairs;    // (lists, kCounterStride), zeroed: how many pairs each list has
  int* pair_ranks;         // (pairs): the place of each within its list; -1 if skipped or repeated
  int* first_pair;         // (lists + 1)
  int64_t* first_item[2];  // (lists + 1), for each pass

  // What must be zeroed comes first. Returns its end.
  char* lay_out(Arena& arena, const Lists& lists, int64_t queries);

  // A pair's place when they are grouped by list, in no fixed order within one; -1 for none.
  __device__ int place(int pair, int list) const {
    if (pair_ranks == nullptr) return pair;
    const int rank = pair_ranks[pair], first = first_pair[max(list, 0)];
    return rank < 0 ? -1 : first + rank;
  }
};

void group_pairs(CudaContext& context, const Problem& problem, const Grouping& grouping);

struct alignas(16) Item {
  int list;  // -1 once the work is done
  int first_pair, end_pair;
  int list_begin, list_end;  // rows
  int begin, end;            // positions among the list's rows that the pass sees
  int shift;

  // The row seen at a position; list_end or more if none. The jitter keeps a period in the data
  // from biasing the sample.
  __device__ int row_at(int position) const {
    const int first = list_begin + (position << shift);
    return first + __funnelshift_l(first * 0x9e3779b1u, 0, shift);
  }
};

__device__ inline int positions(const Pass& pass, RowRange rows) {
  return (static_cast<int>(rows.size()) + (1 << pass.shift) - 1) >> pass.shift;
}

__device__ inline int64_t count_items(const Pass& pass, int pairs, RowRange rows) {
  return int64_t{ceil_div(pairs, pass.item_pairs)} *
         ceil_div(positions(pass, rows), pass.item_rows);
}

// Item `index` of one list. Neighbours share their pairs, which keeps those in the cache.
__device__ inline Item list_item(const Pass& pass, int list, int64_t index, int first_pair,
                                 int pairs, RowRange rows) {
  const int seen = positions(pass, rows), row_parts = ceil_div(seen, pass.item_rows),
            pair_parts = ceil_div(pairs, pass.item_pairs);
  if (index >= int64_t{row_parts} * pair_parts) return {-1};
  const int height = round_up(ceil_div(seen, row_parts), pass.row_granule),
            length = round_up(ceil_div(pairs, pair_parts), pass.pair_granule);
  const int pair_part = static_cast<int>(index / row_parts),
            begin = static_cast<int>(index - int64_t{pair_part} * row_parts) * height;
  return {list,
          first_pair + pair_part * length,
          first_pair + min(pairs, (pair_part + 1) * length),
          static_cast<int>(rows.begin),
          static_cast<int>(rows.end),
          begin,
          min(seen, begin + height),
          pass.shift};
}

// By a whole warp, which searches the prefix sums 32 ways at a time.
__device__ inline Item find_item(const Problem& problem, const Grouping& grouping, bool sample,
                                 int64_t index) {
  const Lists& lists = problem.lists;
  const int64_t* first_item = grouping.first_item[sample];
  int list = 0, first_pair = 0, pairs = static_cast<int>(problem.queries);
  if (lists.is_grouped()) {
    const int count = static_cast<int>(lists.count);
    for (int stride = 1 << (31 - __clz(max(count - 1, 1))) / 5 * 5; stride > 0; stride /= kWarp) {
      const int own = list + lane_id() * stride;
      list +=
          (__popc(__ballot_sync(kAllLanes, own < count && first_item[own] <= index)) - 1) * stride;
    }
    index -= first_item[list];
    first_pair = grouping.first_pair[list];
    pairs = grouping.first_pair[list + 1] - first_pair;
  }
  return list_item(grouping.passes[sample], list, index, first_pair, pairs, lists.rows_of(list));
}

}  // namespace torchpq::cuda
