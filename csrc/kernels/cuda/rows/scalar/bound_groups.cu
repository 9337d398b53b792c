// The pass over the tensor cores: a block holds a tile of a list's codes, and streams the list's
// queries past it.
#include "kernels/cuda/rows/scalar/code_tile.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {
namespace {

struct Integers {
  static constexpr Operands kOperands = Operands::kInt8;
};

// The two pairs of each lane, 64 to a warpgroup. Places past the item's end repeat its last.
class PairStream {
 public:
  __device__ PairStream(const IntegerBatch& batch, const Item& item)
      : batch_(batch), last_(item.end_pair - 1), first_(item.first_pair + uniform(warp_id()) * 16) {
    look_up(0);
  }

  // Apart from the constructor, so that the tile can be sent for in between.
  __device__ void start() {
    fetch(0);
    const int steps = batch_.plan.steps, step = min(kSteps + lane_id() % 4, steps - 1);
    for (const int query : queries_)
      prefetch_line(batch_.vectors + (query * steps + step) * kStepWords);
  }

  __device__ bool done() const { return first_ - warp_id() % 4 * 16 > last_; }
  __device__ bool is_idle() const { return first_ > last_; }  // the whole warp
  __device__ bool real(int h) const { return first_ + lane_id() / 4 + 8 * h <= last_; }
  __device__ const IntegerPair& pair(int h, int ahead = 0) const {
    return batch_.pairs[min(first_ + ahead * stride() + lane_id() / 4 + 8 * h, last_)];
  }

  // The products with a tile. The next pairs' first steps are then on their way.
  template <int kSums>
  __device__ void multiply(int (&sums)[kSums], TileChunks tile) {
    const int steps = batch_.plan.steps;
    for (int& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step += kSteps) {
      const bool is_last = step + kSteps >= steps;
      Stage operands;
      for (int i = 0; i < kSteps; ++i) set_step(operands + 2 * i, stage_[0][i], stage_[1][i]);
      if (is_last) look_up(1);
      multiply_stage<Integers>(sums, operands, min(steps - step, kSteps), tile.skip(4 * step),
                               [] {});
      fetch(is_last ? 0 : step + kSteps);
    }
  }

  __device__ void advance() { first_ += stride(); }

 private:
  static constexpr int kSteps = 3;  // a whole Stage would not fit beside the sums

  __device__ static int stride() { return blockDim.x / kWarpgroup * kOperandVectors; }

  __device__ void look_up(int ahead) {
    for (int h = 0; h < 2; ++h) queries_[h] = pair(h, ahead).query;
  }

  __device__ void fetch(int step) {
    const int steps = batch_.plan.steps;
    for (int h = 0; h < 2; ++h) {
      const uint4* source = reinterpret_cast<const uint4*>(batch_.vectors) +
                            static_cast<uint32_t>((queries_[h] * steps + step) * 4 + lane_id() % 4);
      for (int i = 0; i < kSteps; ++i)
        stage_[h][i] = step + i < steps ? __ldg(source + 4 * i) : uint4{};
    }
  }

  const IntegerBatch& batch_;
  int last_;
  int first_;  // the warp's place
  int queries_[2];
  uint4 stage_[2][kSteps];
};

// `first_group` is the tile's, within its list.
template <int kSums>
__device__ void store_bounds(const IntegerBatch& batch, const PairStream& stream,
                             const int (&sums)[kSums], int first_group) {
  constexpr int kGroupSums = 2 * kGroupRows;
  const TileTerms& terms = CodeTile::terms();
  const bool is_l2 = batch.queries.metric == Metric::kL2;
  const float rounding = batch.rounding();
  const int t = lane_id() % 4;
  float steps[2], factors[2], least[2][kSums / kGroupSums];
  for (int h = 0; h < 2; ++h) {
    const IntegerPair& pair = stream.pair(h);
    steps[h] = pair.step;
    factors[h] =
        is_l2 ? 1
              : -fmaf(2 * rounding * pair.length, CodeTile::offset().length, pair.centroid_score);
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const int h = i / 2 % 2;
    const RowTerms row = terms.rows[i / 4 * 8 + 2 * t + i % 2];
    const float cost =
        fmaf(steps[h], row.of_product * static_cast<float>(sums[i]), row.of_pair * factors[h]);
    float& of_group = least[h][i / kGroupSums];
    of_group = i % kGroupSums == 2 * h ? cost : fminf(of_group, cost);
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const IntegerPair& pair = stream.pair(h);
    if (!stream.real(h) || pair.first_bound < 0) continue;
    const float constant = (is_l2 ? pair.centroid_score * (1 - 4 * rounding) : 0) - 0x1p-120f;
    Grade* bounds = batch.bounds + (pair.first_bound + first_group);
#pragma unroll
    for (int i = 0; i < kSums / kGroupSums; i += 2) {
      const int group = i / 2 * (kStripRows / kGroupRows) + 2 * t;
      const auto grade = [&](int e) {
        const GroupTerms of = terms.groups[group + e];
        const float margin = fmaf(of.of_error, pair.error, of.of_length * pair.length);
        return grade_of_cost(margin < INFINITY ? least[h][i + e] - margin + constant : -INFINITY);
      };
      *reinterpret_cast<uint2*>(bounds + group) = {grade(0), grade(1)};
    }
  }
}

__global__ void __launch_bounds__(kMostIntegerThreads, 1)
    bound_groups_kernel(const __grid_constant__ IntegerBatch batch,
                        const __grid_constant__ ScalarCodes stored, ByteRows codes) {
  __shared__ Item items[2];
  __shared__ int64_t listed;  // the items in batch.items
  // The last warp looks one item ahead.
  const bool is_scout = threadIdx.x >= blockDim.x - kWarp;
  const auto find = [&](Item& item, int64_t index) {
    if (index >= listed) {
      const bool is_past = listed < batch.plan.items;
      const Item found =
          is_past ? Item{-1} : find_item(batch.problem, batch.grouping, false, index);
      if (lane_id() == 0) item = found;
    } else if (lane_id() < sizeof(Item) / 16) {
      __pipeline_memcpy_async(reinterpret_cast<uint4*>(&item) + lane_id(),
                              reinterpret_cast<const uint4*>(batch.items + index) + lane_id(), 16);
    }
    __pipeline_commit();
  };
  if (is_scout) {
    const Lists& lists = batch.problem.lists;
    if (lane_id() == 0)
      listed = lists.flat() ? 0 : min(batch.grouping.first_item[0][lists.count], batch.plan.items);
    __syncwarp();
    find(items[0], blockIdx.x);
  }
  codes.open();
  __pipeline_wait_prior(0);
  __syncthreads();

  for (int turn = 0; items[turn].list >= 0; turn ^= 1) {
    const Item& item = items[turn];
    int64_t taken = 0;
    if (is_scout && lane_id() == 0) taken = atomicAdd(batch.items_taken, 1);
    int begin = item.begin;
    do {
      CodeTile tile(batch, item, begin);
      PairStream stream(batch, item);
      if (begin == item.begin) tile.start_loading_offset(item.list);
      tile.send_for_rows(codes, stored);
      stream.start();
      with_alignment(codes.alignment(), [&](auto alignment) {
        with_bits(stored.format.bits, [&](auto bits) { tile.load<alignment, bits>(codes); });
      });
      tile.finish_loading(stored);
      if (begin == item.begin && is_scout)
        find(items[turn ^ 1], gridDim.x + __shfl_sync(kAllLanes, taken, 0));
      with_size<kStripRows, 2 * kStripRows>(tile.columns(), [&](auto columns) {
#pragma unroll 1
        for (; !stream.done() && begin < item.end; stream.advance()) {
          int sums[columns / 2];
          stream.multiply(sums, tile.chunks());
          if (!stream.is_idle()) store_bounds(batch, stream, sums, begin / kGroupRows);
        }
      });
      begin += batch.plan.tile_rows;
      __pipeline_wait_prior(0);
      // The next turn may overwrite this item once the barrier is passed.
    } while (__syncthreads_or(begin < item.end));
  }
}

}  // namespace

int64_t bounding_shared_bytes(int64_t steps, int tile_rows) {
  return 16 * Offset::chunks(static_cast<int>(steps)) + steps * kStepBytes * (tile_rows + 1);
}

void bound_groups(CudaContext& context, const IntegerBatch& batch, const ScalarCodes& stored) {
  launch(context, bound_groups_kernel, batch.plan.grid, batch, stored,
         {stored.codes, batch.problem.lists.rows, stored.format.bytes()});
}

}  // namespace torchpq::cuda
