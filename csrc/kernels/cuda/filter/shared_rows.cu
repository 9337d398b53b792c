// Conditions that all queries share, tested once for each row.
#include "kernels/cuda/filter/row_run.cuh"
#include "kernels/cuda/filter/steps.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostThreads = 1024;

__global__ void mask_rows_kernel(const __grid_constant__ Problem problem, Conditions shared,
                                 bool* mask) {
  const int64_t first = grid_thread() / kWarp * RowRun::kLength, end = problem.lists.rows;
  const RowRun run(problem.lists, problem.mask, first, end);
  const uint32_t passing = shared.passing(0, run.rows, run.alive);
  for (int i = 0; i < RowRun::kPerLane; ++i) {
    if (first + i * kWarp + lane_id() < end) mask[run.rows[i]] = passing >> i & 1;
  }
}

// A block a list. Its picks lie in order at the start of its own span.
__global__ void __launch_bounds__(kMostThreads)
    pick_rows_kernel(const __grid_constant__ Problem problem, Conditions shared, int counted,
                     uint32_t* picks, int64_t* ends, unsigned* passing) {
  const RowRange rows = problem.lists.rows_of(blockIdx.x);
  int64_t end = rows.begin, passed = 0;
  for (int64_t first = rows.begin; first < rows.end; first += blockDim.x * RowRun::kPerLane) {
    const RowRun run(problem.lists, problem.mask, first + warp_id() * RowRun::kLength, rows.end);
    const uint32_t alive = shared.first(counted).passing(0, run.rows, run.alive),
                   picked = shared.after(counted).passing(0, run.rows, alive);
    passed += __popc(alive);
    const auto [through, total] = sum_through_thread(__popc(picked));
    run.list(picked, uniform(static_cast<int>(through) - __popc(picked)),
             [&](unsigned place, uint32_t row) { picks[end + place] = row; });
    end += total;
  }
  passed = sum_through_thread(passed).total;
  if (threadIdx.x == 0) ends[blockIdx.x] = end, passing[blockIdx.x] = passed;
}

}  // namespace

void mask_rows(CudaContext& context, Problem& problem, Conditions shared) {
  bool* mask = context.scratch<bool>(problem.lists.rows);
  tally("masked_by_conditions");
  launch(context, mask_rows_kernel,
         thread_each(ceil_div<int64_t>(problem.lists.rows, RowRun::kPerLane)), problem, shared,
         mask);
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
