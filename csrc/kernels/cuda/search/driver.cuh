// The driver of every search. A kind of row, in rows/, gives it:
//   RowCosts costs
//   double rival_cycles               of its exact scan, or 0 to bar the bounded scan
//   with_estimates(plan, body)        calls body(Operand, Rows of product_pass.cuh, Scorer)
//   with_scorer(is_alone, body)       calls body(RowCosts, Scorer), for an exact scan that is alone
//                                     or follows a bounded one
//   with_direct_scorer(body)          calls body(Scorer), for scattered rows of any lists
//   QueryList own_scan()              optional: a third scan, if it is the fastest. It returns what
//                                     it leaves to the exact scan, and rival_cycles counts it.
// An Operand is the queries as the tensor cores take them:
//   bound()                           the Bound of product_pass.cuh
//   in_zones(problem)                 the problem, with the queries' zones if it has looked for any
//   prepare(context, batch, first_query, workspace)  writes a batch's vectors and enters its pairs
#pragma once

#include "kernels/cuda/filter/filter.cuh"
#include "kernels/cuda/search/copies.cuh"
#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/query_tile_pass.cuh"
#include "kernels/cuda/search/rescore.cuh"
#include "kernels/cuda/search/row_tile_pass.cuh"
#include "kernels/cuda/search/sliced_pass.cuh"
#include "kernels/cuda/search/thresholds.cuh"

namespace torchpq::cuda {

template <class Rows, class Bound>
void run_pass(CudaContext& context, const ProductPass& pass, const Rows& rows, const Bound& any) {
  const Bound bound = any.for_pass(pass.workspace, pass.sample);
  const RowTiles& of_rows = pass.workspace.plan.row_tiles[pass.sample];
  const QueryTiles& of_queries = pass.workspace.plan.query_tiles;
  if (pass.sample || of_queries.capacity == 0) {
    return launch(
        context,
        of_rows.is_light ? row_tile_kernel<Rows, Bound, true> : row_tile_kernel<Rows, Bound, false>,
        {of_rows.blocks, of_rows.threads, of_rows.shared_bytes}, pass, rows, bound);
  }
  auto kernel = query_tile_kernel<Rows, Bound>;
  if constexpr (requires { &Rows::table_of; }) {
    if (of_queries.slice_bytes > 0) kernel = sliced_kernel<Rows, Bound>;
  }
  launch(context, kernel, {of_queries.blocks, kQueryTileThreads, of_queries.shared_bytes}, pass,
         rows, bound);
}

// The search for batches. Tensor cores estimate every score; a sample of the estimates gives each
// query a threshold; the rows that the rounding bound cannot put beyond it are rescored exactly. A
// query is settled if k of those are within the threshold. Returns the others.
template <class Operand, class Rows, class Scorer>
QueryList bounded_scan(const Job& job, const BoundedPlan& plan, const Operand& queries,
                       const Rows& rows, const Scorer& scorer) {
  CudaContext& context = job.context;
  const Problem problem = queries.in_zones(job.problem);
  auto bound = queries.bound();
  tally("bounded");
  const QueryTiles& tiles = plan.query_tiles;
  tally(tiles.slice_bytes > 0 ? "sliced" : tiles.capacity > 0 ? "query_tiles" : "row_tiles");
  tally("sampled", plan.passes[1].shift > 0 ? problem.queries : 0);
  tally("rescored_by_table", plan.rescoring.by_table);
  const Workspace workspace(context, problem, plan);
  for (int64_t first = 0; first < problem.queries; first += plan.batch) {
    const Problem batch = problem.batch(first, plan.batch);
    workspace.clear(context, first == 0);
    group_pairs(context, batch, workspace.grouping);
    queries.prepare(context, batch, first, workspace);
    run_pass(context, {batch, workspace, true}, rows, bound);
    launch(context, set_thresholds_kernel<decltype(bound)>, thread_each(batch.queries * kWarp),
           batch, workspace, bound);
    run_pass(context, {batch, workspace, false}, rows, bound);
    rescore(job,
            {workspace.candidates, batch.queries, first, workspace.thresholds, workspace.unsettled,
             problem.lists.flat()},
            plan.rescoring.cycles, scorer);
    if (is_counting) workspace.tally_batch(context, batch.queries);
  }
  return workspace.unsettled;
}

// Reorders each query's Hamming results by row.
void order_by_row(const Job& job, const TopK& top);

template <class Kind, class Stored>
void scan(Job job, const Search& args, const Stored& stored) {
  const Kind kind(job, args, stored);
  QueryList left;
  const auto plan = plan_bounded_scan(job.device, job.problem, kind.costs, kind.rival_cycles);
  if (affords(plan ? plan->cycles : kind.rival_cycles, 2 * launch_cycles(job.device)))
    drop_copies(job, stored);
  if (plan) {
    kind.with_estimates(*plan,
                        [&](const auto&... parts) { left = bounded_scan(job, *plan, parts...); });
  } else if constexpr (requires { kind.own_scan(); }) {
    left = kind.own_scan();
  }
  const bool is_alone = left.count == nullptr;
  tally("exact", is_alone);
  if (is_counting && !is_alone) tally("fell_back", fetched(job.context, left.count, 1)[0]);
  kind.with_scorer(is_alone, [&](const RowCosts& costs, const auto& scorer) {
    exact_scan(job, costs, scorer, left);
  });
  if (const Candidates& gathered = job.problem.gathered; gathered.counts != nullptr) {
    if (is_counting) tally_gathered(job);
    kind.with_direct_scorer([&](const auto& scorer) {
      const double cycles = kAlwaysGathered * kind.costs.rescore_row;
      rescore(job, {gathered, job.problem.queries}, cycles, scorer);
    });
  }
  if (!args.top.sorted && args.top.counts == nullptr) order_by_row(job, args.top);
}

// `width` is that of a query, in elements.
template <class Kind, class Stored>
void drive(CudaContext& context, const Search& args, const Stored& stored, int64_t width) {
  const auto scan_all = [&](const Job& job, const Search& batch) {
    scan<Kind>(job, batch, stored);
  };
  if (is_filtered(args.filter)) return for_filtered_batches(context, args, width, true, scan_all);
  scan_all({context, Device::current(), unfiltered_problem(args)}, args);
}

}  // namespace torchpq::cuda
