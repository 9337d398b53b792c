// The general search: blocks stream a query's rows through a Scorer into a Selection. It serves few
// queries, sizes that have no tuned kernel, and the queries that the bounded scan hands back.
#pragma once

#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {

// One launch finds places [begin, begin + k) of the results; a larger k takes several.
struct ExactScan {
  static constexpr int kThreads = 512;
  static constexpr int kSmallestRound = 256, kLargestRound = 16384;
  static constexpr double kMergeCycles = 8000;  // that a query must cost to be worth splitting

  Problem problem;
  QueryList list;
  int64_t begin;
  int k;
  int64_t end;  // the last round also fills the empty slots up to here
  int block_budget;
  int most_parts;
  int shortest_slice;
  Key* partial;  // (queries, k, parts), used when parts > 1

  __device__ int64_t queries() const { return list.count ? *list.count : problem.queries; }
  __device__ int64_t query(int64_t i) const { return list.count ? list.queries[i] : i; }

  // How many blocks share a query. They split its probes first, then the rows of each list.
  __host__ __device__ int parts(int64_t queries) const {
    if (queries >= block_budget) return 1;
    const int parts = std::min(block_budget / static_cast<int>(queries), most_parts);
    return parts <= problem.lists.nprobe || parts == 1
               ? parts
               : parts - parts % static_cast<int>(problem.lists.nprobe);
  }

  // Late slices of a short list are empty.
  __device__ RowRange slice(RowRange rows, int index, int slices) const {
    const int64_t length =
        max(static_cast<uint32_t>(rows.size()) / slices + int64_t{1}, int64_t{shortest_slice});
    return {min(rows.begin + index * length, rows.end),
            min(rows.begin + (index + 1) * length, rows.end)};
  }
};

// Sizes the first round and allocates for it.
ExactScan plan_exact_scan(const Job& job, const RowCosts& costs, QueryList list, int scorer_bytes, int resident_blocks);

// Combines the blocks' partial results, if queries were split.
void merge_parts(CudaContext& context, const ExactScan& scan);

// A block's slice of a probed list. It has no rows if the probe is empty or repeats an earlier one.
struct Visit {
  int list;
  RowRange rows;
};

// By a whole warp.
__device__ inline Visit plan_visit(const ExactScan& scan, int64_t query, int probe, int slice,
                                   int slices) {
  const Lists& lists = scan.problem.lists;
  const int list = lists.probed(query * lists.nprobe + probe);
  if (list < 0) return {};
  const RowRange rows = scan.slice(lists.rows_of(list), slice, slices);
  bool repeated = false;
  for (int i = lane_id(); i < probe; i += kWarp)
    repeated |= lists.probed(query * lists.nprobe + i) == list;
  return {list, __any_sync(kAllLanes, repeated) ? RowRange{} : rows};
}

template <class Scorer>
__device__ void offer_rows(const Problem& problem, int64_t query, const Visit& visit,
                           const Scorer& scorer, Selection& selection) {
  constexpr int kLongestOffer = 1 << 30;
  for (int64_t first = visit.rows.begin; first < visit.rows.end; first += kLongestOffer) {
    const auto row_at = [row = static_cast<uint32_t>(first)](int i) { return row + i; };
    const auto grade_at = [&](int i, int lanes) {
      return scorer.grade(query, visit.list, row_at(i), lanes);
    };
    selection.offer<Scorer::kUnroll>(
        static_cast<int>(min(visit.rows.end - first, int64_t{kLongestOffer})),
        problem.mask ? problem.mask + first : nullptr, grade_at, row_at);
  }
}

template <class Scorer>
__global__ void __launch_bounds__(ExactScan::kThreads, Scorer::kResidentBlocks)
    exact_scan_kernel(const __grid_constant__ ExactScan scan, Scorer scorer) {
  constexpr int kWarps = ExactScan::kThreads / kWarp;
  __shared__ Visit visits[kWarps];
  const int64_t queries = scan.queries();
  if (queries == 0) return;
  const Problem& problem = scan.problem;
  const int nprobe = static_cast<int>(problem.lists.nprobe), parts = scan.parts(queries),
            probe_parts = max(1, min(nprobe, parts));
  scorer.open();
  for (int64_t item = blockIdx.x; item < queries * parts; item += gridDim.x) {
    const int64_t index = parts == 1 ? item : static_cast<uint32_t>(item) / parts,
                  query = scan.query(index);
    const int part = static_cast<int>(item - index * parts);
    const Key last = scan.begin > 0 ? problem.results.read(query, scan.begin - 1) : 0;
    Selection selection(dynamic_shared<char>() + scorer.shared_bytes(), scan.k,
                        last + (scan.begin > 0 && last != kNoKey));
    bool new_query = true;
    const int probes = last == kNoKey ? 0 : ceil_div(nprobe - part % probe_parts, probe_parts);
    for (int i = 0; i < probes; ++i) {
      // Each warp plans one of the next visits, so that they share the wait for memory.
      if (i % kWarps == 0) {
        if (i > 0) __syncthreads();
        if (i + warp_id() < probes) {
          const Visit own =
              plan_visit(scan, query, part % probe_parts + (i + warp_id()) * probe_parts,
                         part / probe_parts, parts / probe_parts);
          if (lane_id() == 0) visits[warp_id()] = own;
        }
        __syncthreads();
      }
      const Visit& visit = visits[i % kWarps];
      if (visit.rows.size() == 0) continue;
      scorer.prefetch(visit.rows);
      scorer.enter(query, visit.list, new_query);
      new_query = false;
      offer_rows(problem, query, visit, scorer, selection);
    }
    const SortedKeys best = selection.finish();
    if (parts == 1) {
      problem.results.write(query, scan.begin, scan.end, best);
    } else {
      for (int i = threadIdx.x; i < scan.k; i += blockDim.x)
        scan.partial[(index * scan.k + i) * parts + part] = best.at(i);
    }
  }
}

template <class Scorer>
void exact_scan(const Job& job, const RowCosts& costs, const Scorer& scorer, QueryList list) {
  const auto& [context, device, problem] = job;
  ExactScan scan = plan_exact_scan(job, costs, list, scorer.shared_bytes(), Scorer::kResidentBlocks);
  const int64_t k = problem.results.k,
                found_at_most = std::clamp<int64_t>(problem.lists.rows, 1, k);
  // A list is mostly empty, so it gets only as many blocks as run at once.
  const int64_t blocks =
      list.count ? 2 * device.processors : problem.queries * scan.parts(problem.queries);
  const int shared_bytes =
      scorer.shared_bytes() + Selection::shared_bytes(scan.k, ExactScan::kThreads);
  for (; scan.begin < found_at_most; scan.begin += scan.k) {
    scan.k = static_cast<int>(std::min<int64_t>(scan.k, found_at_most - scan.begin));
    scan.end = scan.begin + scan.k == found_at_most ? k : scan.begin + scan.k;
    launch(context, exact_scan_kernel<Scorer>, {blocks, ExactScan::kThreads, shared_bytes}, scan,
           scorer);
    merge_parts(context, scan);
    tally("later_rounds", scan.begin > 0);
  }
}

}  // namespace torchpq::cuda
