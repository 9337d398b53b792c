// The search for batches. Tensor cores estimate every score; a sample of the estimates gives each
// query a threshold; the rows that the rounding bound cannot put beyond it are rescored exactly. A
// query is settled if k of those are within the threshold. Any other goes to the exact scan.
#pragma once

#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/product_scan.cuh"

namespace torchpq::cuda {

constexpr int kMostRescoreThreads = 1024;

// A block a query. `first_query` places the batch within the whole problem.
template <class Scorer>
__global__ void __launch_bounds__(kMostRescoreThreads)
    rescore_kernel(const __grid_constant__ Results results,
                   const __grid_constant__ Workspace workspace, int64_t first_query,
                   Scorer scorer) {
  const int64_t query = first_query + blockIdx.x;
  const unsigned count = workspace.candidate_counts[blockIdx.x];
  const Grade threshold = workspace.thresholds[blockIdx.x];
  if (count <= workspace.plan.capacity) {
    const Candidate* candidates =
        workspace.candidates + int64_t{blockIdx.x} * workspace.plan.capacity;
    Key* keys = dynamic_shared<Key>();
    scorer.open();
    Selection best(keys, static_cast<int>(results.k), 0, threshold);
    best.offer(count, scorer.lanes, [&](int64_t i) {
      const Candidate candidate = candidates[i];
      return make_key(scorer.grade(query, candidate.list, candidate.row), candidate.row);
    });
    const int found = best.finish();
    if (found == results.k || threshold == kNoGrade)
      return results.write(query, 0, results.k, keys, found);
  }
  if (threadIdx.x == 0)
    workspace.unsettled.queries[atomicAdd(workspace.unsettled.count, 1)] = query;
}

// prepare(batch, first_query, workspace) fills the vectors, terms and order of a batch.
// multiply(scan) calls scan_products. Returns the queries left to the exact scan.
template <class Prepare, class Multiply, class Scorer>
QueryList bounded_scan(CudaContext& context, const Device& device, const Problem& problem,
                       const BoundedPlan& plan, const Prepare& prepare, const Multiply& multiply,
                       const Scorer& scorer) {
  const Workspace workspace(context, problem, plan);
  const int k = static_cast<int>(problem.results.k);
  for (int64_t first = 0; first < problem.queries; first += plan.batch) {
    Problem batch = problem;
    batch.queries = std::min(plan.batch, problem.queries - first);
    if (!batch.lists.flat()) batch.lists.probes += first * batch.lists.nprobe;

    workspace.clear(context, first == 0);
    group_pairs(context, batch, plan, workspace.grouping);
    prepare(batch, first, workspace);
    multiply(ProductScan{batch, workspace, true});
    find_thresholds(context, batch.queries, workspace);
    multiply(ProductScan{batch, workspace, false});

    // Small blocks waste least, but few queries need large ones to fill the device.
    const int64_t work = int64_t{plan.expected_candidates} * scorer.lanes;
    const int64_t to_fill = std::min(work, 1024 * device.processors / batch.queries);
    const int threads = power_of_two(std::max({work / 16, to_fill, int64_t{k} / 4}), 2 * kWarp,
                                     kMostRescoreThreads);
    launch(context, rescore_kernel<Scorer>,
           {batch.queries, threads, Selection::shared_bytes(k, threads, scorer.lanes)},
           problem.results, workspace, first, scorer);
  }
  return workspace.unsettled;
}

}  // namespace torchpq::cuda
