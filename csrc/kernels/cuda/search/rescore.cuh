// The last step of the bounded scan: the exact top k of each query's candidates.
#pragma once

#include "kernels/cuda/search/selection.cuh"
#include "kernels/cuda/search/workspace.cuh"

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
    scorer.enter(query, 0, true);
    Selection selection(dynamic_shared<char>() + scorer.shared_bytes(), static_cast<int>(results.k),
                        0, threshold);
    const auto grade_at = [&](int i, int lanes) {
      return scorer.grade(query, candidates[i].list, candidates[i].row, lanes);
    };
    selection.offer(count, nullptr, grade_at, [&](int i) { return candidates[i].row; });
    const SortedKeys best = selection.finish();
    if (best.count == results.k || threshold == kNoGrade)
      return results.write(query, 0, results.k, best);
  }
  if (threadIdx.x == 0)
    workspace.unsettled.append(query);
}

template <class Scorer>
void rescore(CudaContext& context, const Device& device, const Problem& batch,
             const Workspace& workspace, int64_t first_query, const Scorer& scorer) {
  // Small blocks waste least, but few queries, or much shared memory each, need large ones to fill
  // the device.
  const int64_t k = batch.results.k, work = static_cast<int64_t>(workspace.plan.rescoring.cycles);
  const int64_t to_fill = std::min(work / 4, 1024 * device.processors / batch.queries);
  const int threads =
      power_of_two(std::max({work / 100, to_fill, k / 2, int64_t{scorer.shared_bytes()} / 128}),
                   kWarp, kMostRescoreThreads);
  const int bytes = scorer.shared_bytes() + Selection::shared_bytes(static_cast<int>(k), threads);
  launch(context, rescore_kernel<Scorer>, {batch.queries, threads, bytes}, batch.results, workspace,
         first_query, scorer);
}

}  // namespace torchpq::cuda
