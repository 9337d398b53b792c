#include "kernels/cuda/device.cuh"
#include "kernels/quantizer_steps.h"

namespace torchpq {
namespace cuda {
namespace {

// `count` items of `width` values. Each item has `lanes` neighbouring threads.
struct Items {
  int64_t count;
  int width;
  int lanes;

  Items(int64_t items, int64_t values)
      : count(items), width(narrow_size(values, "dim")), lanes(power_of_two(values, 1, kWarp)) {}

  Grid grid() const { return thread_each(count * lanes); }

  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  // Calls body(item, width), with whole warps: past the end, with the last item and a width of 0.
  template <class Body>
  __device__ void for_each(const Body& body) const {
    for (int64_t thread = grid_thread(); thread - lane_id() < count * lanes;
         thread += grid_threads()) {
      const int64_t item = shift_down(thread, lanes);
      body(min(item, count - 1), item < count ? width : 0);
    }
  }
};

__global__ void start_stages_kernel(const __grid_constant__ StartStages args, Items rows) {
  rows.for_each([&](int64_t row, int width) {
    const bool is_usable = steps::is_usable(args, row);
    if (rows.lane() == 0 && width > 0) args.is_usable[row] = is_usable;
    with_elements(args.x, [&](const auto* x) {
#pragma unroll 4
      for (int i = rows.lane(); i < width; i += rows.lanes) {
        args.left[row * width + i] = is_usable ? static_cast<float>(__ldg(x + row * width + i)) : 0;
      }
    });
  });
}

__global__ void finish_stage_kernel(const __grid_constant__ FinishStage args, Items slices) {
  slices.for_each([&](int64_t slice, int width) {
    const int64_t row = slice / args.codebook.m, group = slice % args.codebook.m;
    const float* codeword = steps::codeword_of(args, row, group);
    const bool shows_faults = codeword == nullptr && !steps::is_masked(args.start, row);
    float square = 0;
    for (int i = slices.lane(); i < width; i += slices.lanes) {
      // The arrays may be the same, so all loads come before any store.
      const int64_t at = slice * width + i;
      const float chosen = codeword == nullptr ? 0 : codeword[i];
      const float error = args.seen[at] - chosen, left = args.left[at];
      const float slope = args.stage == 0 ? 0 : args.slope[at];
      float quantized = args.stage == 0 ? 0 : args.quantized[at];
      if (shows_faults) quantized += 0 * load_float(args.start.x, at);
      square = fmaf(error, error, square);
      args.quantized[at] = quantized + chosen;
      args.slope[at] = slope + error;
      if (args.next != nullptr) args.next[at] = left - chosen;
    }
    square = sum_over_lanes(square, slices.lanes);
    if (slices.lane() == 0 && width > 0) steps::note_choice(args, row, group, square);
  });
}

// Of a block's share of the slices, and of the rows.
struct Subtotal {
  double errors;
  int64_t usable;
};

constexpr int kSummingThreads = 256;  // and the most blocks

__device__ longlong2 share_of_block(int64_t count) {
  const int64_t each = ceil_div<int64_t>(count, gridDim.x);
  return {min(blockIdx.x * each, count), min((blockIdx.x + 1) * each, count)};
}

// In the block's first thread.
__device__ double sum_over_block(double value) {
  __shared__ double of_warp[kSummingThreads / kWarp];
  value = sum_over_lanes(value, kWarp);
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  for (int warp = 1; warp < kSummingThreads / kWarp; ++warp) value += of_warp[warp];
  return value;
}

__global__ void take_subtotals_kernel(const __grid_constant__ SummarizeStages args,
                                      Subtotal* subtotals) {
  const longlong2 slices = share_of_block(args.slices), rows = share_of_block(args.rows);
  Subtotal own{};
#pragma unroll 4
  for (int64_t i = slices.x + threadIdx.x; i < slices.y; i += blockDim.x)
    own.errors += args.errors[i];
  for (int64_t i = rows.x + threadIdx.x; i < rows.y; i += blockDim.x)
    own.usable += args.is_usable[i];
  own = {sum_over_block(own.errors), sum_through_thread(own.usable).total};
  if (threadIdx.x == 0) subtotals[blockIdx.x] = own;
}

// The last block has the totals.
__global__ void summarize_stages_kernel(const __grid_constant__ SummarizeStages args,
                                        const Subtotal* subtotals) {
  const Subtotal own = threadIdx.x < gridDim.x ? subtotals[threadIdx.x] : Subtotal{};
  const double errors = sum_over_block(own.errors);
  int64_t usable = sum_through_thread(threadIdx.x < blockIdx.x ? own.usable : 0).total;
  const longlong2 rows = share_of_block(args.rows);
  for (int64_t row = rows.x + threadIdx.x; row - threadIdx.x < rows.y; row += blockDim.x) {
    const BlockSums sums = sum_through_thread(row < rows.y && args.is_usable[row]);
    if (row < rows.y) args.ends[row] = usable + sums.through;
    usable += sums.total;
  }
  if (threadIdx.x == 0 && blockIdx.x == gridDim.x - 1) steps::note_loss(args, errors, usable);
}

// A block for each codebook.
__global__ void __launch_bounds__(1024)
    number_idlers_kernel(const __grid_constant__ FindRevivals args, int64_t* turns,
                         int64_t* idlers) {
  const int64_t size = args.codewords.size;
  int64_t before = 0;
  for (int64_t first = 0; first < size; first += blockDim.x) {
    const int64_t codeword = blockIdx.x * size + first + threadIdx.x;
    const bool exists = first + threadIdx.x < size, is_idler = exists && steps::age(args, codeword);
    const BlockSums sums = sum_through_thread(is_idler);
    if (exists) turns[codeword] = is_idler ? before + sums.through : 0;
    before += sums.total;
  }
  if (threadIdx.x == 0) idlers[blockIdx.x] = before;
}

__global__ void draw_candidates_kernel(const __grid_constant__ FindRevivals args,
                                       const int64_t* turns, const int64_t* idlers) {
  constexpr int kEach = FindRevivals::kCandidates;
  for (int64_t i = grid_thread(); i < args.codewords.count() * kEach; i += grid_threads()) {
    steps::draw_candidate(args, i / kEach, i % kEach, turns[i / kEach],
                          idlers[i / kEach / args.codewords.size]);
  }
}

__global__ void aim_codewords_kernel(const __grid_constant__ AimCodewords args, Items codewords) {
  codewords.for_each([&](int64_t codeword, int width) {
    const float* target = steps::target_of(args, codeword);
    for (int i = codewords.lane(); i < width; i += codewords.lanes) {
      args.targets[codeword * width + i] = target == nullptr ? 0 : target[i];
    }
  });
}

__global__ void move_codewords_kernel(const __grid_constant__ MoveCodewords args, Items codewords) {
  codewords.for_each([&](int64_t codeword, int width) {
    const int64_t first = codeword * width;
    int others = 0;
    for (int i = codewords.lane(); i < width; i += codewords.lanes)
      others += args.targets[first + i] != 0;
    const steps::Move move =
        steps::move_of(args, codeword, sum_over_lanes(others, codewords.lanes) == 0);
    for (int i = codewords.lane(); i < width; i += codewords.lanes) {
      args.next_values[first + i] = move.from(args.values[first + i], args.targets[first + i]);
    }
    __syncwarp();  // all lanes have read the count
    if (codewords.lane() == 0 && width > 0) steps::note_move(args, codeword, move);
  });
}

template <class Args>
void launch_each(CudaContext& context, void (*kernel)(Args, Items), const Args& args, Items items) {
  launch(context, kernel, items.grid(), args, items);
}

}  // namespace
}  // namespace cuda

void start_stages(CudaContext& context, const StartStages& args) {
  cuda::launch_each(context, cuda::start_stages_kernel, args, {args.rows, args.dim});
}

void finish_stage(CudaContext& context, const FinishStage& args) {
  cuda::launch_each(context, cuda::finish_stage_kernel, args,
                    {args.start.rows * args.codebook.m, args.codebook.dsub});
}

void summarize_stages(CudaContext& context, const SummarizeStages& args) {
  using namespace cuda;
  const Grid grid{std::clamp<int64_t>(args.slices / kSummingThreads, 1, kSummingThreads),
                  kSummingThreads};
  Subtotal* subtotals = context.scratch<Subtotal>(grid.blocks);
  launch(context, take_subtotals_kernel, grid, args, subtotals);
  launch(context, summarize_stages_kernel, grid, args, subtotals);
}

void find_revivals(CudaContext& context, const FindRevivals& args) {
  using namespace cuda;
  const int64_t count = args.codewords.count();
  const int codebooks = narrow_size(count / args.codewords.size, "stages * groups");
  int64_t* turns = context.scratch<int64_t>(count + codebooks);
  launch(context, number_idlers_kernel, {codebooks, power_of_two(args.codewords.size, kWarp, 1024)},
         args, turns, turns + count);
  launch(context, draw_candidates_kernel, thread_each(count * FindRevivals::kCandidates), args,
         turns, turns + count);
}

void aim_codewords(CudaContext& context, const AimCodewords& args) {
  cuda::launch_each(context, cuda::aim_codewords_kernel, args, {args.codewords.count(), args.dsub});
}

void move_codewords(CudaContext& context, const MoveCodewords& args) {
  cuda::launch_each(context, cuda::move_codewords_kernel, args,
                    {args.codewords.count(), args.dsub});
}

}  // namespace torchpq
