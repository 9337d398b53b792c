// The search for batches. Tensor cores estimate every score; a sample of the estimates gives each
// query a threshold; the rows that the rounding bound cannot put beyond it are rescored exactly. A
// query is settled if k of those are within the threshold. Any other goes to the exact scan.
#pragma once

#include "kernels/cuda/search/query_tile_pass.cuh"
#include "kernels/cuda/search/rescore.cuh"
#include "kernels/cuda/search/row_tile_pass.cuh"
#include "kernels/cuda/search/thresholds.cuh"

namespace torchpq::cuda {

template <class Rows, class Bound>
void run_pass(CudaContext& context, const ProductPass& pass, const Rows& rows, const Bound& bound) {
  const RowTiles& of_rows = pass.workspace.plan.row_tiles;
  const QueryTiles& of_queries = pass.workspace.plan.query_tiles;
  if (pass.sample || of_queries.capacity == 0)
    launch(context, row_tile_kernel<Rows, Bound>,
           {of_rows.blocks, of_rows.threads, of_rows.shared_bytes}, pass, rows, bound);
  else
    launch(context, query_tile_kernel<Rows, Bound>,
           {of_queries.blocks, kQueryTileThreads, of_queries.shared_bytes}, pass, rows, bound);
}

// prepare(batch, first_query, workspace) fills in a batch's vectors and enters its pairs. Returns
// the queries left to the exact scan.
template <class Prepare, class Rows, class Bound, class Scorer>
QueryList bounded_scan(CudaContext& context, const Device& device, const Problem& problem,
                       const BoundedPlan& plan, const Prepare& prepare, const Rows& rows,
                       const Bound& bound, const Scorer& scorer) {
  const Workspace workspace(context, problem, plan);
  for (int64_t first = 0; first < problem.queries; first += plan.batch) {
    Problem batch = problem;
    batch.queries = std::min(plan.batch, problem.queries - first);
    if (!batch.lists.flat()) batch.lists.probes += first * batch.lists.nprobe;

    workspace.clear(context, first == 0);
    group_pairs(context, batch, plan, workspace.grouping);
    prepare(batch, first, workspace);
    run_pass(context, {batch, workspace, true}, rows, bound);
    launch(context, set_thresholds_kernel<Bound>, thread_each(batch.queries * kWarp), batch,
           workspace, bound);
    run_pass(context, {batch, workspace, false}, rows, bound);
    rescore(context, device, batch, workspace, first, scorer);
  }
  return workspace.unsettled;
}

}  // namespace torchpq::cuda
