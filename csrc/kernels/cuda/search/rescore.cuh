// The exact top k of each query's candidates: the last step of the bounded scan, and all that a
// query with gathered rows needs.
#pragma once

#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {

struct Shortlists {
  Candidates candidates;
  int64_t queries;
  int64_t first_query = 0;            // within the whole problem
  const Grade* thresholds = nullptr;  // (queries): if given, k candidates must be within each
  QueryList unsettled{};              // if given, takes the queries that get no results
  bool is_flat = false;  // then a candidate's list may be a zone, which is no concern of a scorer
};

// A block a query.
template <class Scorer>
__global__ void __launch_bounds__(kMostRescoreThreads, Scorer::kResidentBlocks)
    rescore_kernel(const __grid_constant__ Results results,
                   const __grid_constant__ Shortlists shortlists, Scorer scorer) {
  const int64_t query = shortlists.first_query + blockIdx.x;
  const unsigned count = *shortlists.candidates.count(blockIdx.x);
  const Grade threshold = shortlists.thresholds ? shortlists.thresholds[blockIdx.x] : kNoGrade;
  if (count <= shortlists.candidates.capacity) {
    const Candidate* candidates = shortlists.candidates.of(blockIdx.x);
    scorer.open();
    scorer.enter(query, 0, true);
    Selection selection(dynamic_shared<char>() + scorer.shared_bytes(), static_cast<int>(results.k),
                        0, threshold);
    const auto grade_at = [&](int i, int lanes) {
      return scorer.grade(query, shortlists.is_flat ? 0 : candidates[i].list, candidates[i].row,
                          lanes);
    };
    selection.offer(count, nullptr, grade_at, [&](int i) { return candidates[i].row; });
    const SortedKeys best = selection.finish();
    if (best.count == results.k || threshold == kNoGrade)
      return results.write(query, 0, results.k, best);
  }
  if (threadIdx.x == 0 && shortlists.unsettled.count != nullptr) shortlists.unsettled.append(query);
}

// `cycles` is the expected cost of a query.
template <class Scorer>
void rescore(const Job& job, const Shortlists& shortlists, double cycles, const Scorer& scorer) {
  // Small blocks waste least, but few queries, or much shared memory each, need large ones to fill
  // the device.
  const Results& results = job.problem.results;
  const int64_t k = results.k, work = static_cast<int64_t>(cycles);
  const int64_t to_fill = std::min(work / 4, 1024 * job.device.processors / shortlists.queries);
  const int threads =
      power_of_two(std::max({work / 100, to_fill, k / 2, int64_t{scorer.shared_bytes()} / 128}),
                   kWarp, kMostRescoreThreads);
  const int bytes = scorer.shared_bytes() + Selection::shared_bytes(static_cast<int>(k), threads);
  launch(job.context, rescore_kernel<Scorer>, {shortlists.queries, threads, bytes}, results,
         shortlists, scorer);
}

}  // namespace torchpq::cuda
