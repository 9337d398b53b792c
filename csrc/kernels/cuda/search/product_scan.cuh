// The tensor-core pass of the bounded scan. A block holds one tile of a list's queries in shared
// memory; each warp decodes 32 rows at a time straight into registers and multiplies them with all
// of those. The sample pass records good estimates; the full pass emits the rows that may reach a
// query's threshold.
//
// Rows produces 16-byte chunks of rows, in two stages so that both loads can run ahead:
//   void open(void* shared)                   by the whole block
//   Fetched fetch(uint32_t row, int chunk)
//   uint4 decode(Fetched, int chunk)
// Bound turns products into "merit", where higher is better:
//   Sum                                       the accumulator's type
//   Sum row_term(Sum self_product, bool sample)
//   Sum merit(Sum product, Sum row_term)
//   Sum start(float4 terms, Grade threshold)  an accumulator from which the merit of every row
//                                             within the threshold is at least 0, or NaN
//   Grade grade(float4 terms, Sum merit)      not below the exact grade of such a row
//   kNever, kNoRow                            a start that admits nothing; a row term that never
//   wins
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/search/workspace.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {

struct ProductScan {
  Problem problem;
  Workspace workspace;
  bool sample;
};

template <class Sum>
struct TileQueries {
  float4 terms[kMostTileQueries];
  Sum starts[kMostTileQueries];
  int queries[kMostTileQueries];  // -1 for padding
  int64_t next_item;
};

// Hits wait here until a warp has enough of them to spend an atomic's latency on.
class HitQueue {
 public:
  __device__ explicit HitQueue(uint2* entries) : entries_(entries) {}
  __device__ bool worth_flushing() const { return size_ >= kWarp; }

  // Bit 8n + 2i + e of `hits` stands for row `row + 8n + e` and tile query `query + 8i`.
  __device__ void push(uint32_t hits, int row, int query) {
    const unsigned pushing = __ballot_sync(kAllLanes, hits != 0);
    if (hits != 0)
      entries_[size_ + __popc(pushing & ((1u << lane_id()) - 1))] = {
          hits, static_cast<unsigned>(row << 8 | query)};
    size_ += __popc(pushing);
  }

  __device__ void flush(const Workspace& workspace, const int* queries, int list, int first_row) {
    __syncwarp();
    for (int index = lane_id(); index < size_; index += kWarp) {
      const uint2 entry = entries_[index];
      uint32_t hits[4], places[4];
      int owners[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        owners[i] = queries[(entry.y & 0xff) + 8 * i];
        hits[i] = owners[i] < 0 ? 0 : entry.x >> 2 * i & 0x03030303;
        if (hits[i] != 0)
          places[i] = atomicAdd(&workspace.candidate_counts[owners[i]], __popc(hits[i]));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        for (; hits[i] != 0 && places[i] < workspace.plan.capacity; hits[i] &= hits[i] - 1) {
          const int row = first_row + static_cast<int>(entry.y >> 8) + __ffs(hits[i]) - 1;
          workspace.candidates[int64_t{owners[i]} * workspace.plan.capacity + places[i]++] = {row,
                                                                                              list};
        }
      }
    }
    __syncwarp();
    size_ = 0;
  }

 private:
  static_assert(kHitQueueBytes == sizeof(uint2) * (kWarp + kMostTileQueries));

  uint2* entries_;
  int size_ = 0;
};

// The chunks that lane 4g + t multiplies: chunk 4 * step + t of rows g, g + 8, g + 16 and g + 24 of
// each of its warp's tiles. Decoding runs one step ahead and fetching two, also across tiles.
template <class Rows>
class RowStream {
 public:
  __device__ RowStream(const Rows& rows, const Schedule& schedule, const Item& item, int steps)
      : source_(rows),
        schedule_(schedule),
        item_(item),
        steps_(steps),
        tile_(item.first_tile + warp_id()) {
    enter_tile();
    fetch();
    advance();
  }

  __device__ void next(uint4 (&chunks)[4]) {
#pragma unroll
    for (int n = 0; n < 4; ++n) chunks[n] = decoded_[n];
    advance();
  }

 private:
  __device__ void enter_tile() {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const uint32_t row = schedule_.row_at(item_, tile_ * kTileRows + 8 * n + lane_id() / 4);
      rows_[n] = min(row, static_cast<uint32_t>(item_.list_end - 1));
    }
  }

  __device__ void fetch() {
#pragma unroll
    for (int n = 0; n < 4; ++n) fetched_[n] = source_.fetch(rows_[n], 4 * step_ + lane_id() % 4);
  }

  __device__ void advance() {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      decoded_[n] = source_.decode(fetched_[n], 4 * step_ + lane_id() % 4);
    if (++step_ == steps_) {
      step_ = 0;
      tile_ += blockDim.x / kWarp;
      enter_tile();
    }
    fetch();
  }

  const Rows& source_;
  const Schedule& schedule_;
  const Item& item_;
  int steps_;
  int tile_;
  int step_ = 0;
  uint32_t rows_[4];
  typename Rows::Fetched fetched_[4];
  uint4 decoded_[4];
};

// 32 rows against 16 * kGroups queries. sums[j][n][2h + e] belongs to query 16j + 8h + g and row
// 8n + 2t + e.
template <class Bound, int kGroups>
struct TileProduct {
  using Sum = typename Bound::Sum;

  Sum sums[kGroups][4][4];
  Sum row_terms[4][2];

  template <class Rows>
  __device__ TileProduct(RowStream<Rows>& stream, const Bound& bound, const Sum* starts,
                         uint32_t vectors, int steps, bool sample) {
    const int pitch = query_pitch(steps);
    uint32_t address = vectors + lane_id() % 16 * pitch + lane_id() / 16 * 16;
    Sum selves[4][4] = {};
    const auto step = [&](auto first) {
      uint4 rows[4];
      stream.next(rows);
#pragma unroll
      for (int j = 0; j < kGroups; ++j) {
        const uint4 front = load_matrices(address + 16 * j * pitch);
        const uint4 back = load_matrices(address + 16 * j * pitch + kStepBytes / 2);
        if constexpr (first) {
          const Sum upper = starts[16 * j + lane_id() / 4],
                    lower = starts[16 * j + 8 + lane_id() / 4];
#pragma unroll
          for (int n = 0; n < 4; ++n)
            mma(sums[j][n], front, rows[n].x, rows[n].y, {upper, upper, lower, lower});
        } else {
#pragma unroll
          for (int n = 0; n < 4; ++n) mma(sums[j][n], front, rows[n].x, rows[n].y, sums[j][n]);
        }
#pragma unroll
        for (int n = 0; n < 4; ++n) mma(sums[j][n], back, rows[n].z, rows[n].w, sums[j][n]);
      }
      // The rows' squared lengths are the diagonal of their product with themselves.
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint4 even = rows[n & 2], odd = rows[n | 1];
        mma(selves[n], uint4{even.x, odd.x, even.y, odd.y}, rows[n].x, rows[n].y, selves[n]);
        mma(selves[n], uint4{even.z, odd.z, even.w, odd.w}, rows[n].z, rows[n].w, selves[n]);
      }
      address += kStepBytes;
    };
    step(std::true_type{});
#pragma unroll 1
    for (int i = 1; i < steps; ++i) step(std::false_type{});
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = i / 2, e = i % 2, holder = 9 * (lane_id() % 4) + 4 * e;
      row_terms[n][e] =
          bound.row_term(__shfl_sync(kAllLanes, selves[n][n % 2 * 2 + e], holder), sample);
    }
  }

  __device__ Sum merit(int query, int n, int e) const {
    return Bound::merit(sums[query / 2][n][query % 2 * 2 + e], row_terms[n][e]);
  }

  // Bit 8n + e of `valid` is set for this lane's real rows.
  __device__ void record_best(const Bound& bound, const TileQueries<Sum>& tile, uint32_t valid,
                              Grade* slot, int slots) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!(valid >> (i / 2 * 8 + i % 2) & 1)) row_terms[i / 2][i % 2] = Bound::kNoRow;
    }
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      Sum best = Bound::kNever;
#pragma unroll
      for (int row = 0; row < 8; ++row) best = max(best, merit(i, row / 2, row % 2));
      const int place = 8 * i + lane_id() / 4, query = tile.queries[place];
      const Grade grade = bound.grade(tile.terms[place], best);
      if (query >= 0 && best > Bound::kNever) atomicMax(slot + int64_t{query} * slots, ~grade);
    }
  }

  __device__ void push_hits(HitQueue& queue, uint32_t valid, int first_row) const {
    uint32_t misses[kGroups / 2] = {};
#pragma unroll
    for (int bit = 31; bit >= 0; --bit) {
#pragma unroll
      for (int word = 0; word < kGroups / 2; ++word) {
        misses[word] = push_sign(misses[word], merit(4 * word + bit / 2 % 4, bit / 8, bit % 2));
      }
    }
#pragma unroll
    for (int word = 0; word < kGroups / 2; ++word) {
      queue.push(~misses[word] & valid * 0x55, first_row + 2 * (lane_id() % 4),
                 32 * word + lane_id() / 4);
    }
  }
};

// Starts the copy of an item's query vectors and fills in `tile`. Padding repeats the last vector.
template <class Bound>
__device__ void load_queries(const ProductScan& scan, const Bound& bound, const Item& item,
                             TileQueries<typename Bound::Sum>& tile, char* vectors) {
  const Workspace& workspace = scan.workspace;
  const int padded = round_up(item.pairs, kQueryGranule), warps = blockDim.x / kWarp;
  const int place = lane_id() * warps + warp_id();
  const int index = item.first_pair + min(place, item.pairs - 1);
  const int pair = workspace.grouping.order ? workspace.grouping.order[index] : index;
  const int query = pair / static_cast<int>(scan.problem.lists.nprobe);

  const int chunks = 4 * workspace.plan.steps, pitch = query_pitch(workspace.plan.steps);
  for (int first = 0; first * warps < padded; first += 4) {
    const int holder = first + lane_id() / 8;
    const int vector =
        __shfl_sync(kAllLanes, workspace.plan.vector_per_pair ? pair : query, holder);
    const uint4* source =
        reinterpret_cast<const uint4*>(workspace.vectors) + int64_t{vector} * chunks;
    auto* target = reinterpret_cast<uint4*>(vectors + (holder * warps + warp_id()) * pitch);
    for (int i = lane_id() % 8; i < chunks; i += 8)
      __pipeline_memcpy_async(target + i, source + i, sizeof(uint4));
  }
  __pipeline_commit();

  if (place >= padded) return;
  tile.queries[place] = place < item.pairs ? query : -1;
  if (scan.sample) {
    tile.terms[place] = workspace.terms[pair];
    tile.starts[place] = 0;
  } else {
    const auto start = bound.start(workspace.terms[pair], workspace.thresholds[query]);
    const bool open =
        place < item.pairs && __ldcg(&workspace.candidate_counts[query]) <= workspace.plan.capacity;
    tile.starts[place] = open ? start : Bound::kNever;
  }
}

template <class Rows, class Bound>
__global__ void __launch_bounds__(kMostScanThreads, 1)
    product_scan_kernel(const __grid_constant__ ProductScan scan, Rows rows,
                        const __grid_constant__ Bound bound) {
  __shared__ TileQueries<typename Bound::Sum> tile;
  const Workspace& workspace = scan.workspace;
  const BoundedPlan& plan = workspace.plan;
  const Schedule schedule(plan, scan.sample);
  const int warps = blockDim.x / kWarp;

  char* queues = dynamic_shared<char>();
  char* vectors = queues + warps * kHitQueueBytes;
  HitQueue queue(reinterpret_cast<uint2*>(queues + warp_id() * kHitQueueBytes));
  Item item = find_item(scan.problem, workspace.grouping, schedule, scan.sample, blockIdx.x);
  if (item.list < 0) return;
  rows.open(vectors + plan.tile_queries * query_pitch(plan.steps));
  __syncthreads();

  while (item.list >= 0) {
    int64_t next_item = gridDim.x;
    if (threadIdx.x == 0) next_item += atomicAdd(&workspace.items_taken[scan.sample], 1);
    load_queries(scan, bound, item, tile, vectors);
    RowStream<Rows> stream(rows, schedule, item, plan.steps);
    __pipeline_wait_prior(0);
    __syncthreads();

    const int first_row = item.list_begin + item.first_tile * kTileRows;
    for (int row_tile = item.first_tile + warp_id(); row_tile < item.end_tile; row_tile += warps) {
      const uint32_t row = schedule.row_at(item, row_tile * kTileRows + lane_id());
      const bool real = row < item.list_end && scan.problem.allows(row);
      const auto multiply = [&](auto groups) {
        TileProduct<Bound, groups> product(stream, bound, tile.starts, shared_address(vectors),
                                           plan.steps, scan.sample);
        const uint32_t valid = __ballot_sync(kAllLanes, real) >> 2 * (lane_id() % 4) & 0x03030303;
        if (scan.sample) {
          const uint32_t slot = 4 * (row_tile + (item.list * 0x9e3779b1u >> 24)) + lane_id() % 4;
          product.record_best(bound, tile, valid, workspace.slots + (slot & (plan.slots - 1)),
                              plan.slots);
        } else {
          product.push_hits(queue, valid, (row_tile - item.first_tile) * kTileRows);
        }
      };
      switch (ceil_div(item.pairs, kQueryGranule)) {
        case 1:
          multiply(std::integral_constant<int, 2>{});
          break;
        case 2:
          multiply(std::integral_constant<int, 4>{});
          break;
        case 3:
          multiply(std::integral_constant<int, 6>{});
          break;
        default:
          multiply(std::integral_constant<int, 8>{});
      }
      if (queue.worth_flushing() || row_tile + warps >= item.end_tile)
        queue.flush(workspace, tile.queries, item.list, first_row);
    }
    if (threadIdx.x == 0) tile.next_item = next_item;
    __syncthreads();
    item = find_item(scan.problem, workspace.grouping, schedule, scan.sample, tile.next_item);
  }
}

template <class Rows, class Bound>
void scan_products(CudaContext& context, const ProductScan& scan, const Rows& rows,
                   const Bound& bound) {
  const BoundedPlan& plan = scan.workspace.plan;
  launch(context, product_scan_kernel<Rows, Bound>, {plan.blocks, plan.threads, plan.shared_bytes},
         scan, rows, bound);
}

}  // namespace torchpq::cuda
