// Conditions that all queries share, tested once for each row.
#include "kernels/cuda/filter/row_run.cuh"
#include "kernels/cuda/filter/steps.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostThreads = 1024;

__global__ void mask_rows_kernel(const __grid_constant__ Problem problem, Conditions shared,
                                 bool* mask) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.x * RowRun::kPerLane;
  const RowRange own{first, min(first + blockDim.x * RowRun::kPerLane, problem.lists.rows)};
  for_runs(problem.lists, problem.mask, own, [&](const RowRun& run) {
    const uint32_t passing = shared.passing(0, run.rows, run.alive);
    const int64_t lane_row = first + warp_id() * RowRun::kLength + lane_id();
    for (int i = 0; i < RowRun::kPerLane; ++i) {
      if (lane_row + i * kWarp < own.end) mask[run.rows[i]] = passing >> i & 1;
    }
  });
}

// A block a list. Its picks stay within its own span, in no fixed order.
__global__ void __launch_bounds__(kMostThreads)
    pick_rows_kernel(const __grid_constant__ Problem problem, Conditions shared, int counted,
                     uint32_t* picks, int64_t* ends, unsigned* passing) {
  __shared__ unsigned picked, passed;
  if (threadIdx.x == 0) picked = passed = 0;
  __syncthreads();
  const RowRange rows = problem.lists.rows_of(blockIdx.x);
  for_runs(problem.lists, problem.mask, rows, [&](const RowRun& run) {
    const uint32_t alive = shared.first(counted).passing(0, run.rows, run.alive);
    const unsigned total = __reduce_add_sync(kAllLanes, __popc(alive));
    if (lane_id() == 0) atomicAdd(&passed, total);
    run.append(shared.after(counted).passing(0, run.rows, alive), &picked,
               [&](unsigned place, uint32_t row) { picks[rows.begin + place] = row; });
  });
  __syncthreads();
  if (threadIdx.x == 0) ends[blockIdx.x] = rows.begin + picked, passing[blockIdx.x] = passed;
}

}  // namespace

void mask_rows(CudaContext& context, Problem& problem, Conditions shared) {
  bool* mask = context.scratch<bool>(problem.lists.rows);
  tally("masked_by_conditions");
  launch(context, mask_rows_kernel,
         thread_each(ceil_div<int64_t>(problem.lists.rows, RowRun::kPerLane)), problem, shared, mask);
  problem.mask = mask;
}

const unsigned* pick_rows(CudaContext& context, Problem& problem, Conditions shared, int counted) {
  Lists& lists = problem.lists;
  auto* picks = context.scratch<uint32_t>(lists.rows);
  auto* ends = context.scratch<int64_t>(lists.count);
  auto* passing = context.scratch<unsigned>(lists.count);
  const int threads =
      power_of_two(static_cast<int64_t>(lists.mean_rows()) / RowRun::kPerLane, 128, kMostThreads);
  tally("picked");
  launch(context, pick_rows_kernel, {lists.count, threads}, problem, shared, counted, picks, ends,
         passing);
  lists.picks = picks, lists.ends = ends, problem.mask = nullptr;
  return passing;
}

}  // namespace torchpq::cuda
