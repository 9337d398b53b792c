// The general search: blocks stream a query's rows through a Scorer into a Selection. It serves few
// queries, sizes that have no tuned kernel, and the queries that the bounded scan hands back.
#pragma once

#include "kernels/cuda/search/problem.cuh"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {

// One launch finds places [begin, begin + k) of the results; a larger k takes several.
struct ExactScan {
  static constexpr int kThreads = 512;
  static constexpr int kSmallestRound = 256, kLargestRound = 4096;

  Problem problem;
  QueryList list;
  int64_t begin;
  int k;
  int64_t end;  // the last round also fills the empty slots up to here
  int block_budget;
  int most_parts;
  Key* partial;  // (queries * parts, Selection::kept(k)), used when parts > 1

  __device__ int64_t queries() const { return list.count ? *list.count : problem.queries; }
  __device__ int64_t query(int64_t i) const { return list.count ? list.queries[i] : i; }

  // How many blocks share a query. They split its probes first, then the rows of each list.
  __host__ __device__ int parts(int64_t queries) const {
    const int64_t parts = std::clamp<int64_t>(block_budget / queries, 1, most_parts);
    const int64_t nprobe = std::max<int64_t>(problem.lists.nprobe, 1);
    return static_cast<int>(parts <= nprobe ? parts : parts / nprobe * nprobe);
  }
};

// Sizes the first round and allocates for it.
ExactScan plan_exact_scan(CudaContext& context, const Device& device, const Problem& problem,
                          QueryList list, int scorer_bytes, int lanes);

// Combines the blocks' partial results, if queries were split.
void merge_parts(CudaContext& context, const ExactScan& scan);

__device__ inline bool repeats_earlier_probe(const Lists& lists, int64_t query, int64_t probe) {
  if (probe == 0) return false;
  const int64_t first = query * lists.nprobe, list = lists.probed(first + probe);
  bool found = false;
  for (int64_t i = threadIdx.x; i < probe; i += blockDim.x)
    found |= lists.probed(first + i) == list;
  return __syncthreads_or(found);
}

// Slice `index` of `slices`. Short lists are not worth a table each, so late slices may be empty.
__device__ inline RowRange slice_of(RowRange rows, int index, int slices, int shortest) {
  const int64_t length = max(ceil_div<int64_t>(rows.size(), slices), int64_t{shortest});
  return {min(rows.begin + index * length, rows.end),
          min(rows.begin + (index + 1) * length, rows.end)};
}

template <class Scorer>
__global__ void __launch_bounds__(ExactScan::kThreads, 2)
    exact_scan_kernel(const __grid_constant__ ExactScan scan, Scorer scorer) {
  const int64_t queries = scan.queries();
  if (queries == 0) return;
  const Problem& problem = scan.problem;
  const Lists& lists = problem.lists;
  const int parts = scan.parts(queries);
  const int probe_parts = static_cast<int>(std::clamp<int64_t>(lists.nprobe, 1, parts));
  Key* keys = dynamic_shared<Key>() + scorer.shared_bytes() / sizeof(Key);
  scorer.open();

  for (int64_t item = blockIdx.x; item < queries * parts; item += gridDim.x) {
    const int64_t query = scan.query(item / parts);
    const int part = static_cast<int>(item % parts);
    const Key last = scan.begin > 0 ? problem.results.read(query, scan.begin - 1) : 0;
    Selection best(keys, scan.k, last + (scan.begin > 0 && last != kNoKey));
    bool new_query = true;
    for (int64_t probe = part % probe_parts; probe < lists.nprobe; probe += probe_parts) {
      const int64_t list = lists.probed(query * lists.nprobe + probe);
      if (list < 0 || last == kNoKey || repeats_earlier_probe(lists, query, probe)) continue;
      const RowRange rows = slice_of(lists.rows_of(list), part / probe_parts, parts / probe_parts,
                                     2 * shift_down(ExactScan::kThreads, scorer.lanes));
      if (rows.size() == 0) continue;
      scorer.enter(query, list, new_query);
      new_query = false;
      best.offer(rows.size(), scorer.lanes, [&](int64_t i) {
        const int64_t row = rows.begin + i;
        const Grade grade = scorer.grade(query, list, row);
        return problem.allows(row) ? make_key(grade, static_cast<uint32_t>(row)) : kNoKey;
      });
    }
    if (parts == 1) {
      problem.results.write(query, scan.begin, scan.end, keys, best.finish());
    } else {
      const int count = best.gather(), width = Selection::kept(scan.k);
      for (int i = threadIdx.x; i < width; i += blockDim.x) {
        scan.partial[item * width + i] = i < count ? keys[i] : kNoKey;
      }
    }
  }
}

template <class Scorer>
void exact_scan(CudaContext& context, const Device& device, const Problem& problem,
                const Scorer& scorer, QueryList list = {}) {
  ExactScan scan =
      plan_exact_scan(context, device, problem, list, scorer.shared_bytes(), scorer.lanes);
  const int64_t k = problem.results.k,
                found_at_most = std::clamp<int64_t>(problem.lists.rows, 1, k);
  // A list is mostly empty, so it gets only as many blocks as run at once.
  const int64_t blocks =
      list.count ? 2 * device.processors : problem.queries * scan.parts(problem.queries);
  const int shared_bytes =
      scorer.shared_bytes() + Selection::shared_bytes(scan.k, ExactScan::kThreads, scorer.lanes);
  for (; scan.begin < found_at_most; scan.begin += scan.k) {
    scan.k = static_cast<int>(std::min<int64_t>(scan.k, found_at_most - scan.begin));
    scan.end = scan.begin + scan.k == found_at_most ? k : scan.begin + scan.k;
    launch(context, exact_scan_kernel<Scorer>, {blocks, ExactScan::kThreads, shared_bytes}, scan,
           scorer);
    merge_parts(context, scan);
  }
}

}  // namespace torchpq::cuda
