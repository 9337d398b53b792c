// The exact scan of a short flat search, such as a probing, in two steps: all multiprocessors store
// the grades, reading each row once for many queries, and then a block selects from each query's.
#pragma once

#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {

struct StoredGrades : Scorer {
  static constexpr int kUnroll = Selection::kPerThread;
  static constexpr int kThreads = 256, kTogether = 4;  // queries to a warp
  static constexpr RowCosts kCosts{.exact_row = 0.25};

  Grade* grades;  // (queries, rows)
  int rows;

  // Where one block is enough for a query, or one query streams many rows, there is no gain.
  static bool suits(const Problem& problem, const RowCosts& costs) {
    constexpr int64_t kMostCount = 1 << 25;
    const int64_t rows = problem.lists.rows;
    return problem.lists.flat() && rows * costs.exact_row > ExactScan::kMergeCycles &&
           problem.queries <= kMostCount / rows &&
           (problem.queries > 1 || rows * kCosts.exact_row <= ExactScan::kMergeCycles);
  }

  // `cached_row` is the cost of a row that the L1 cache holds.
  static double cycles(const Device& device, const Problem& problem, const RowCosts& costs,
                       double cached_row) {
    const int64_t reads = ceil_div<int64_t>(problem.queries, kThreads / kWarp * kTogether);
    return launch_cycles(device) + exact_scan_cycles(problem, kCosts) +
           problem.lists.rows * (reads * costs.exact_row +
                                 round_up<int64_t>(problem.queries, kTogether) * cached_row);
  }

  __device__ Grade grade(int64_t query, int, uint32_t row, int) const {
    return grades[static_cast<uint32_t>(query * rows) + row];
  }
};

// A warp grades `span` rows for its queries, and its neighbours the same rows for the next queries.
template <class Scorer>
__global__ void __launch_bounds__(StoredGrades::kThreads, 2)
    store_grades_kernel(const __grid_constant__ Scorer scorer, int queries, int span,
                        StoredGrades stored) {
  constexpr int kTogether = StoredGrades::kTogether;
  const int warp = static_cast<int>(grid_thread() / kWarp), groups = ceil_div(queries, kTogether);
  const int query = warp % groups * kTogether, first = warp / groups * span;
  const int lanes = min(span, stored.rows - first);
  if (lanes <= 0) return;
  Grade grades[kTogether];
  scorer.grade_for_each(query, queries - 1, first + min(lane_id(), lanes - 1), lanes, grades);
  for (int i = 0; i < kTogether; ++i) {
    if (lane_id() < lanes && query + i < queries)
      stored.grades[(query + i) * stored.rows + first + lane_id()] = grades[i];
  }
}

// For a scorer that needs neither open() nor enter(). Its grade_for_each(first query, last query,
// row, rows, grades) gives the bits that grade() gives.
template <class Scorer>
StoredGrades store_grades(const Job& job, const Scorer& scorer) {
  const int queries = static_cast<int>(job.problem.queries),
            rows = static_cast<int>(job.problem.lists.rows),
            groups = ceil_div(queries, StoredGrades::kTogether);
  const StoredGrades stored{{}, job.context.scratch<Grade>(queries * rows), rows};
  const int span = power_of_two(groups * rows / (tune("SPAN", 24) * job.device.processors), 4, kWarp);
  const int64_t threads = int64_t{groups} * ceil_div(rows, span) * kWarp;
  const int block = power_of_two(groups * kWarp, 128, StoredGrades::kThreads);
  tally("stored_distances");
  launch(job.context, store_grades_kernel<Scorer>, {ceil_div<int64_t>(threads, block), block},
         scorer, queries, span, stored);
  return stored;
}

}  // namespace torchpq::cuda
