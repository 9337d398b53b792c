// The tensor-core pass of the bounded scan. A block decodes a tile of a list's rows once, and
// streams the list's queries past it. The sample pass records good estimates; the full pass emits
// the rows that may reach a query's threshold.
//
// A Bound turns products into "merit", where higher is better:
//   Sum, kOperands                            the types of the product
//   float squares(uint4 chunk)                a chunk's part of a row's squared length
//   uint4 row_term(squares, real, sample)     the first chunk of a decoded row, if kHasRowTerm
//   uint32_t start(float4 terms, threshold)   from which the merit of every row within the
//                                             threshold is at least 0, or NaN
//   void open(sums, starts, term chunks)      begins products, from start plus row term
//   void with_grader(body)                    calls body(grader); grader(terms, merit) is not below
//                                             the exact grade of a row with that merit from start 0
//   kNoMerit                                  at least the merit of rows that are not real
#pragma once

#include "kernels/cuda/search/row_tile.cuh"
#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

struct ProductScan {
  Problem problem;
  Workspace workspace;
  bool sample;
};

// The two queries of each lane in its warpgroup's tiles, read kSteps steps at a time and one such
// stage ahead. Places past the item's end repeat its last.
class QueryStream {
 public:
  static constexpr int kSteps = 4;

  __device__ QueryStream(const Workspace& workspace, const Item& item)
      : workspace_(workspace),
        last_(item.end_pair - 1),
        place_(item.first_pair + warp_id() * 16 + lane_id() / 4) {
    load_entries(0);
    load_entries(1);
    for (int h = 0; h < 2; ++h) prefetch_line(workspace_.entries + place(h, 2));
    load_stage(0, 0);
  }

  __device__ bool done() const {
    return place_ - static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16 + lane_id() / 4) > last_;
  }
  __device__ bool real(int h) const { return place_ + 8 * h <= last_; }
  __device__ int place(int h, int ahead = 0) const {
    return min(place_ + ahead * stride() + 8 * h, last_);
  }
  __device__ Entry entry(int h) const { return entries_[0][h]; }

  // The operands of steps [step, step + kSteps) of this tile, two a step.
  __device__ void take(int step, uint4 (&operands)[2 * kSteps]) {
    for (int i = 0; i < kSteps; ++i) {
      const uint4 upper = stage_[0][i], lower = stage_[1][i];
      operands[2 * i] = {upper.x, lower.x, upper.y, lower.y};
      operands[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    for (uint4& operand : operands) pin(operand);
    const bool wraps = step + kSteps >= workspace_.plan.steps;
    load_stage(wraps, wraps ? 0 : step + kSteps);
  }

  // After the products, as registers are short until then.
  __device__ void look_ahead() {
    load_entries(2);
    for (int h = 0; h < 2; ++h) prefetch_line(workspace_.entries + place(h, 3));
  }

  __device__ void end_tile() {
    place_ += stride();
    for (int h = 0; h < 2; ++h) entries_[0][h] = entries_[1][h], entries_[1][h] = entries_[2][h];
  }

 private:
  __device__ static int stride() { return blockDim.x / kWarpgroup * kTileQueries; }

  __device__ void load_entries(int ahead) {
    for (int h = 0; h < 2; ++h) entries_[ahead][h] = workspace_.entries[place(h, ahead)];
  }

  // Decoding needs the L1 cache for its table.
  __device__ static uint4 load_past_l1(const uint4* source) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(source));
    return v;
  }

  __device__ void load_stage(bool ahead, int step) {
    const int steps = workspace_.plan.steps;
    for (int h = 0; h < 2; ++h) {
      const int query = ahead ? entries_[1][h].query : entries_[0][h].query;
      const int vector = workspace_.plan.vector_per_pair ? place(h, ahead) : query;
      const uint32_t chunk = (vector * steps + step) * 4 + lane_id() % 4;
      const uint4* source = reinterpret_cast<const uint4*>(workspace_.vectors) + chunk;
      for (int i = 0; i < kSteps; ++i) {
        if (step + i < steps) stage_[h][i] = load_past_l1(source + 4 * i);
      }
    }
  }

  const Workspace& workspace_;
  int last_;
  int place_;
  Entry entries_[3][2];
  uint4 stage_[2][kSteps] = {};
};

// A lane's hits of one tile. Their places are claimed at once and written a tile later, when the
// atomics have answered.
class Hits {
 public:
  template <class Sum, int kSums>
  __device__ void claim(const Workspace& workspace, const Sum (&sums)[kSums],
                        const QueryStream& queries) {
    constexpr int kBits = kSums / 2;
    uint32_t misses[2][2] = {};
#pragma unroll
    for (int bit = std::min(kBits, 32) - 1; bit >= 0; --bit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int h = i % 2, own = bit + i / 2 * 32;
        if (own < kBits)
          misses[h][i / 2] = push_sign(misses[h][i / 2], sums[own / 2 * 4 + 2 * h + own % 2]);
      }
    }
    const RowTile::Mask real = RowTile::real_rows() & ~RowTile::Mask{0} >> (64 - kBits);
    for (int h = 0; h < 2; ++h) {
      rows_[h] = queries.real(h) ? ~(RowTile::Mask{misses[h][1]} << 32 | misses[h][0]) & real : 0;
      queries_[h] = queries.entry(h).query;
      if (rows_[h] != 0)
        places_[h] = atomicAdd(workspace.candidate_count(queries_[h]), __popcll(rows_[h]));
    }
  }

  __device__ void write(const Workspace& workspace, const RowTile& tile) {
    const unsigned capacity = workspace.plan.capacity;
    for (int h = 0; h < 2; ++h) {
      for (; rows_[h] != 0 && places_[h] < capacity; rows_[h] &= rows_[h] - 1) {
        const int row = tile.item.list_begin + tile.begin +
                        RowTile::index_of_bit(__ffsll(rows_[h]) - 1, lane_id() % 4);
        workspace.candidates[queries_[h] * capacity + places_[h]++] = {row, tile.item.list};
      }
    }
  }

 private:
  RowTile::Mask rows_[2] = {};
  int queries_[2];
  unsigned places_[2];
};

// atomicMax if `wanted`, without the branch that would keep neighbouring ones from overlapping.
__device__ inline void keep_largest(Grade* slot, Grade value, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.max.u32 [%0], %1;}" ::"l"(slot),
               "r"(value), "r"(int{wanted}));
}

// The best of each group of a lane's rows goes to one of the query's slots. Any rule for which is
// right, as long as it is the same each time.
template <class Bound, class Sum, int kSums>
__device__ void record_best(const Workspace& workspace, const Bound& bound,
                            const Sum (&sums)[kSums], const QueryStream& queries,
                            const RowTile& tile) {
  constexpr int kGroupSums = std::min(kSums, 16);
  const int slots = workspace.plan.slots;
  const float4 terms[] = {workspace.terms[queries.place(0)], workspace.terms[queries.place(1)]};
  const uint32_t first_slot =
      (tile.item.list * 0x9e3779b1u >> 24) * 4 + tile.begin / kGroupSums * 2 + lane_id() % 4;
  bound.with_grader([&](const auto& grader) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Grade* own = workspace.slots + queries.entry(h).query * slots;
#pragma unroll
      for (int first = 0; first < kSums; first += kGroupSums) {
        Sum best = Bound::kNoMerit;
        for (int i = first + 2 * h; i < first + kGroupSums; i += 4)
          best = max(best, max(sums[i], sums[i + 1]));
        const Grade grade = grader(terms[h], best);
        keep_largest(own + ((first_slot + first / kGroupSums * 4) & (slots - 1)), ~grade,
                     queries.real(h) && best > Bound::kNoMerit);
      }
    }
  });
}

template <int kRows, class Bound>
__device__ void multiply_tile(const ProductScan& scan, const Bound& bound, const RowTile& tile,
                              QueryStream& queries) {
  const Workspace& workspace = scan.workspace;
  const int steps = workspace.plan.steps;
  const TileChunks chunks{tile.chunks().address, 16 * kRows};
  Hits hits;
#pragma unroll 1
  for (; !queries.done(); queries.end_tile()) {
    typename Bound::Sum sums[kRows / 2];

    // The compiler overlaps wgmmas only if no branch lies between them.
    const auto stage = [&](int step, auto opens) {
      uint4 operands[2 * QueryStream::kSteps];
      queries.take(step, operands);
      const auto run = [&](auto count) {
        if constexpr (opens)
          bound.open(sums, queries.entry(0).start, queries.entry(1).start, chunks);
        else
          begin_products();
#pragma unroll
        for (int i = 0; i < 2 * count; ++i)
          multiply<Bound::kOperands>(sums, operands[i],
                                     chunks.skip(kTermChunks + 4 * step + 2 * i));
        finish_products(sums);
      };
      if (steps - step >= 4) return run(std::integral_constant<int, 4>{});
      if (steps - step == 3) return run(std::integral_constant<int, 3>{});
      if (steps - step == 2) return run(std::integral_constant<int, 2>{});
      run(std::integral_constant<int, 1>{});
    };
    stage(0, std::true_type{});
#pragma unroll 1
    for (int step = QueryStream::kSteps; step < steps; step += QueryStream::kSteps)
      stage(step, std::false_type{});
    queries.look_ahead();
    if (scan.sample) {
      record_best(workspace, bound, sums, queries, tile);
    } else {
      hits.write(workspace, tile);
      hits.claim(workspace, sums, queries);
    }
  }
  hits.write(workspace, tile);
}

template <class Rows, class Bound>
__global__ void __launch_bounds__(2 * kWarpgroup, 1)
    product_scan_kernel(const __grid_constant__ ProductScan scan, Rows rows,
                        const __grid_constant__ Bound bound) {
  __shared__ int64_t next_item;
  const Workspace& workspace = scan.workspace;
  const BoundedPlan& plan = workspace.plan;
  rows.open();
  for (int64_t index = blockIdx.x;; index = next_item) {
    const Item item = find_item(scan.problem, workspace.grouping, plan, scan.sample, index);
    if (item.list < 0) return;
    int64_t taken = 0;
    if (threadIdx.x == 0) taken = atomicAdd(&workspace.items_taken[scan.sample], 1);
    for (int begin = item.begin; begin < item.end; begin += plan.tile_rows) {
      const RowTile tile(scan.problem, plan, item, begin);
      QueryStream queries(workspace, item);
      rows.with_decoder([&](const auto& decoder) { tile.decode(decoder, bound, scan.sample); });
      tile.prefetch_next(rows);
      __syncthreads();
      if (threadIdx.x == 0) next_item = gridDim.x + taken;
      switch (tile.rows) {
        case 16:
          multiply_tile<16>(scan, bound, tile, queries);
          break;
        case 32:
          multiply_tile<32>(scan, bound, tile, queries);
          break;
        case 64:
          multiply_tile<64>(scan, bound, tile, queries);
          break;
        case 128:
          multiply_tile<128>(scan, bound, tile, queries);
          break;
        case 192:
          multiply_tile<192>(scan, bound, tile, queries);
          break;
        default:
          multiply_tile<kMostTileRows>(scan, bound, tile, queries);
      }
      __syncthreads();
    }
  }
}

}  // namespace torchpq::cuda
