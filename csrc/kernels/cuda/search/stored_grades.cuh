// The exact scan of a short flat search, such as a probing, in two steps: all multiprocessors store
// the grades, reading each row once for many queries, and then a block selects from each query's.
#pragma once

#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {

struct StoredGrades : Scorer {
  static constexpr int kUnroll = Selection::kPerThread;
  static constexpr int kThreads = 512;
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
    const int64_t reads = ceil_div<int64_t>(problem.queries, kThreads / kWarp);
    return launch_cycles(device) + exact_scan_cycles(problem, kCosts) +
           problem.lists.rows * (reads * costs.exact_row + problem.queries * cached_row);
  }

  static StoredGrades allocate(const Job& job) {
    const Problem& problem = job.problem;
    tally("stored_distances");
    return {{},
            job.context.scratch<Grade>(problem.queries * problem.lists.rows),
            static_cast<int>(problem.lists.rows)};
  }

  __device__ Grade grade(int64_t query, int, uint32_t row, int) const {
    return grades[static_cast<uint32_t>(query * rows) + row];
  }
};

// A warp grades `span` rows for one query, and its neighbours the same rows for the next queries.
template <class Scorer>
__global__ void __launch_bounds__(StoredGrades::kThreads, Scorer::kResidentBlocks)
    store_grades_kernel(const __grid_constant__ Scorer scorer, int queries, int span,
                        StoredGrades stored) {
  const int warp = static_cast<int>(grid_thread() / kWarp);
  const int query = warp % queries, first = warp / queries * span;
  const int lanes = min(span, stored.rows - first);
  if (lanes <= 0) return;
  const Grade grade = scorer.grade(query, 0, first + min(lane_id(), lanes - 1), lanes);
  if (lane_id() < lanes) stored.grades[query * stored.rows + first + lane_id()] = grade;
}

// For a scorer that needs neither open() nor enter().
template <class Scorer>
void store_grades(const Job& job, const Scorer& scorer, const StoredGrades& stored) {
  const int queries = static_cast<int>(job.problem.queries), rows = stored.rows;
  const int span = power_of_two(queries * rows / (64 * job.device.processors), 4, kWarp);
  const int64_t threads = int64_t{queries} * ceil_div(rows, span) * kWarp;
  const int block = power_of_two(queries * kWarp, 128, StoredGrades::kThreads);
  launch(job.context, store_grades_kernel<Scorer>, {ceil_div<int64_t>(threads, block), block},
         scorer, queries, span, stored);
}

}  // namespace torchpq::cuda
