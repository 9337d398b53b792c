// The search for batches. Tensor cores estimate every score; a sample of the estimates gives each
// query a threshold; the rows that the rounding bound cannot put beyond it are rescored exactly. A
// query is settled if k of those are within the threshold. Any other goes to the exact scan.
#pragma once

#include "kernels/cuda/search/product_scan.cuh"
#include "kernels/cuda/search/selection.cuh"
#include "kernels/cuda/search/thresholds.cuh"

namespace torchpq::cuda {

// A block a query. `first_query` places the batch within the whole problem.
template <class Scorer>
__global__ void __launch_bounds__(kMostRescoreThreads, Scorer::kResidentBlocks)
    rescore_kernel(const __grid_constant__ Results results,
                   const __grid_constant__ Workspace workspace, int64_t first_query,
                   Scorer scorer) {
  const int64_t query = first_query + blockIdx.x;
  const unsigned count = *workspace.candidate_count(blockIdx.x);
  const Grade threshold = workspace.thresholds[blockIdx.x];
  if (count <= workspace.plan.capacity) {
    const Candidate* candidates = workspace.candidates + blockIdx.x * workspace.plan.capacity;
    scorer.open();
    Selection selection(dynamic_shared<char>(), static_cast<int>(results.k), 0, threshold);
    const auto grade_at = [&](int i, int lanes) {
      return scorer.grade(query, candidates[i].list, candidates[i].row, lanes);
    };
    selection.offer(count, nullptr, grade_at, [&](int i) { return candidates[i].row; });
    const SortedKeys best = selection.finish();
    if (best.count == results.k || threshold == kNoGrade)
      return results.write(query, 0, results.k, best);
  }
  if (threadIdx.x == 0)
    workspace.unsettled.queries[atomicAdd(workspace.unsettled.count, 1)] = query;
}

// prepare(batch, first_query, workspace) fills in a batch's vectors and enters its pairs. Returns
// the queries left to the exact scan.
template <class Prepare, class Rows, class Bound, class Scorer>
QueryList bounded_scan(CudaContext& context, const Device& device, const Problem& problem,
                       const BoundedPlan& plan, const Prepare& prepare, const Rows& rows,
                       const Bound& bound, const Scorer& scorer) {
  const Workspace workspace(context, problem, plan);
  const Grid scan_grid{plan.blocks, plan.threads, plan.shared_bytes};
  const int k = static_cast<int>(problem.results.k);
  for (int64_t first = 0; first < problem.queries; first += plan.batch) {
    Problem batch = problem;
    batch.queries = std::min(plan.batch, problem.queries - first);
    if (!batch.lists.flat()) batch.lists.probes += first * batch.lists.nprobe;

    workspace.clear(context, first == 0);
    group_pairs(context, batch, plan, workspace.grouping);
    prepare(batch, first, workspace);
    launch(context, product_scan_kernel<Rows, Bound>, scan_grid,
           ProductScan{batch, workspace, true}, rows, bound);
    launch(context, set_thresholds_kernel<Bound>, thread_each(batch.queries * kWarp), batch,
           workspace, bound);
    launch(context, product_scan_kernel<Rows, Bound>, scan_grid,
           ProductScan{batch, workspace, false}, rows, bound);

    // Small blocks waste least, but few queries need large ones to fill the device.
    const auto work = static_cast<int64_t>(plan.rescore_cycles);
    const int64_t to_fill = std::min(work / 4, 1024 * device.processors / batch.queries);
    const int threads =
        power_of_two(std::max({work / 200, to_fill, int64_t{k} / 2}), kWarp, kMostRescoreThreads);
    launch(context, rescore_kernel<Scorer>,
           {batch.queries, threads, Selection::shared_bytes(k, threads)}, problem.results,
           workspace, first, scorer);
  }
  return workspace.unsettled;
}

}  // namespace torchpq::cuda
