// A tile of a list's queries in shared memory, and the hits that rows score against it.
//
// A block's memory holds the warps' queues of hits, the tile's (1 + 4 * steps, capacity) chunks,
// the numbers of its queries, and perhaps the table that rows are decoded from, or slices of it.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

struct QueryTile {
  const Workspace& workspace;
  const Item& item;

  __device__ TileChunks chunks() const { return TileChunks::at(memory(), capacity()); }
  __device__ const uint32_t* term_words() const { return reinterpret_cast<uint32_t*>(memory()); }
  __device__ int* numbers() const {
    return reinterpret_cast<int*>(memory() + (1 + 4 * workspace.plan.steps) * capacity());
  }

  // By the whole block, which calls meanwhile() while the vectors arrive. Places past the item's
  // end get zeros and the number -1: copies of one vector would queue at its line of the L2 cache.
  template <class Bound, class Meanwhile>
  __device__ void load(const Bound& bound, const Meanwhile& meanwhile) const {
    const int pairs = item.end_pair - item.first_pair, padded = round_up(pairs, kQueryGranule);
    // Lane 8c + q copies chunk c of each step of a query.
    for (int i = warp_id() * 8 + lane_id() % 8; i < padded; i += kQueryTileThreads / 4) {
      const int place = item.first_pair + min(i, pairs - 1);
      const uint4* source = workspace.chunks_of(
          workspace.plan.vector_per_pair ? place : workspace.entries[place].query);
#pragma unroll 1
      for (int chunk = lane_id() / 8; chunk < 4 * workspace.plan.steps; chunk += 4) {
        uint4* to = memory() + (1 + chunk) * capacity() + i;
        if (i < pairs)
          __pipeline_memcpy_async(to, source + chunk, 16);
        else
          *to = {};
      }
    }
    __pipeline_commit();
    meanwhile();
    // From the last thread, as meanwhile() may keep the first ones.
    for (int i = kQueryTileThreads - 1 - threadIdx.x; i < padded; i += kQueryTileThreads) {
      const Entry entry =
          i < pairs ? workspace.entries[item.first_pair + i] : Entry{-1, Bound::kHopelessStart};
      memory()[i] = bound.query_term(entry);
      numbers()[i] = entry.query;
    }
    __pipeline_wait_prior(0);
    publish_tile();
    __syncthreads();
  }

  // Brings the vectors as far as the L2 cache.
  __device__ void prefetch() const {
    if (item.list < 0 || !workspace.plan.vector_per_pair) return;
    const uint4* end = workspace.chunks_of(item.end_pair);
    for (const uint4* line = workspace.chunks_of(item.first_pair) + 8 * threadIdx.x; line < end;
         line += 8 * kQueryTileThreads)
      prefetch_to_l2(line);
  }

 private:
  __device__ int capacity() const { return workspace.plan.query_tiles.capacity; }
  __device__ static uint4* memory() { return dynamic_shared<uint4>() + kHitQueueBytes / 16; }
};

// The items that a block takes, one after another. Its first warp looks one ahead.
class ItemWalk {
 public:
  __device__ explicit ItemWalk(const ProductPass& pass) : pass_(pass) {
    if (warp_id() == 0) find(0, blockIdx.x);
  }

  __device__ bool next() {
    __syncthreads();
    turn_ ^= 1;
    return uniform(items()[turn_].list) >= 0;
  }

  template <class Rows>
  __device__ QueryTile start(const Rows& rows) {
    const Item& item = items()[turn_];
    taken_ = threadIdx.x == 0 ? atomicAdd(pass_.workspace.items_taken, 1) : 0;
    if (threadIdx.x < kQueryTileThreads / 2)
      rows.prefetch(min(item.row_at(item.begin + threadIdx.x), item.list_end - 1));
    return {pass_.workspace, item};
  }

  template <class Bound>
  __device__ void load(const QueryTile& tile, const Bound& bound) const {
    tile.load(bound, [&] {
      if (warp_id() == 0) find(turn_ ^ 1, gridDim.x + __shfl_sync(kAllLanes, taken_, 0));
    });
    QueryTile{pass_.workspace, items()[turn_ ^ 1]}.prefetch();
  }

 private:
  __device__ static Item* items() {
    __shared__ Item both[2];
    return both;
  }

  __device__ void find(int turn, int64_t index) const {
    const Item found = find_item(pass_.problem, pass_.workspace.grouping, false, index);
    if (lane_id() == 0) items()[turn] = found;
  }

  const ProductPass& pass_;
  int turn_ = 1;
  int64_t taken_;
};

// A warp's hits within one item. They gather in shared memory, so that many share the wait for
// their places among the candidates.
class HitQueue {
 public:
  __device__ HitQueue(const Problem& problem, const QueryTile& tile)
      : problem_(problem), tile_(tile) {}

  // The low and high half of `hits` are of the item's positions `row` and row + 8, against the
  // tile's queries from `query`, a multiple of kQueriesAtOnce. In each round every lane with a hit
  // left queues its lowest, behind those of the lanes below it.
  __device__ void push(TileMask hits, int row, int query) {
    const uint32_t own =
        row * kRowUnit + query * (kGroupUnit / kQueriesAtOnce) + lane_id() % 4 * kLaneUnit;
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, hits != 0)) != 0; hits &= hits - 1) {
      if (hits != 0)
        entries()[count_ + __popc(lanes << 1 << (31 - lane_id()))] = own + __ffsll(hits) - 1;
      count_ += __popc(lanes);
      if (count_ > kQueuedHits - kWarp) flush();
    }
  }

  // Makes the queued hits candidates. The three loops are apart so that a lane's atomics are all in
  // flight at once.
  __device__ void flush() {
    constexpr int kPerLane = kQueuedHits / kWarp;
    const auto& [workspace, item] = tile_;
    const unsigned capacity = workspace.plan.capacity;
    int rows[kPerLane], queries[kPerLane];
    unsigned places[kPerLane];
    __syncwarp();
    const uint32_t failing = problem_.conditions.count > 0 ? find_failing() : 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const auto [query, row] = hit_at(i * kWarp + lane_id());
      queries[i] = failing >> i & 1 ? -1 : query, rows[i] = row;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      places[i] = queries[i] < 0 ? capacity : atomicAdd(workspace.candidates.count(queries[i]), 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (places[i] < capacity)
        workspace.candidates.rows[queries[i] * capacity + places[i]] = {rows[i], item.list};
    }
    count_ = 0;
    __syncwarp();
  }

 private:
  // An entry holds what push() has at hand, and flush() works out the row and the query:
  //
  //   bit  31 .. 11 | 10 .. 8              | 7 6         | 5                | 4 .. 0
  //        row      | query/kQueriesAtOnce | lane_id()%4 | 1 if for row + 8 | bit of that half
  static constexpr uint32_t kHalfUnit = 32, kLaneUnit = 64, kGroupUnit = 256,
                            kRowUnit = kGroupUnit * (kMostTileQueries / kQueriesAtOnce);

  // Its query and row. The query is -1 past the last hit, and for what pads the rows or the
  // queries.
  __device__ int2 hit_at(int index) const {
    const Item& item = tile_.item;
    const uint32_t entry = index < count_ ? entries()[index] : 0;
    const int first = entry % kRowUnit / kGroupUnit * kQueriesAtOnce;
    const int position =
        item.list_begin + item.begin + entry / kRowUnit + entry / kHalfUnit % 2 * 8;
    const int query =
        tile_.numbers()[first + index_of_bit(entry % kHalfUnit, entry / kLaneUnit % 4)];
    if (index >= count_ || position >= item.list_end) return {-1, 0};
    return {query, static_cast<int>(problem_.lists.row_at(position))};
  }

  // A bit for each of the lane's hits that fails its query's conditions.
  __device__ uint32_t find_failing() const {
    uint32_t failing = 0;
#pragma unroll 1
    for (int index = lane_id(); index < count_; index += kWarp) {
      const auto [query, row] = hit_at(index);
      failing |= (query >= 0 && !problem_.passes(query, row)) << index / kWarp;
    }
    return failing;
  }

  __device__ static uint32_t* entries() {
    return dynamic_shared<uint32_t>() + warp_id() * kQueuedHits;
  }

  const Problem& problem_;
  const QueryTile& tile_;
  int count_ = 0;
};

}  // namespace torchpq::cuda
