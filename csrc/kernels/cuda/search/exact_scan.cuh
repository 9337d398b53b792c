// The general search: blocks stream a query's rows through a Scorer into a Selection. It serves few
// queries, sizes that have no tuned kernel, and the queries that the bounded scan hands back.
#pragma once

#include "kernels/cuda/filter/sieve.cuh"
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

  // The sieve's queue follows the scorer in shared memory, and the selection follows it.
  static constexpr int queue_bytes(const Problem& problem) {
    return problem.conditions.count > 0 ? Sieve::kQueueRows * sizeof(uint32_t) : 0;
  }
  static constexpr int shared_bytes(const Problem& problem, int k) {
    return queue_bytes(problem) + Selection::shared_bytes(k, kThreads);
  }

  __device__ int64_t queries() const { return list.count ? *list.count : problem.queries; }
  __device__ int64_t query(int64_t i) const { return list.count ? list.queries[i] : i; }

  // How many blocks share a query. They split its probes first, then the rows of each list.
  __host__ __device__ int parts(int64_t queries) const {
    if (queries >= block_budget) return 1;
    const int parts = std::min(block_budget / static_cast<int>(queries), most_parts);
    const int probes = static_cast<int>(problem.lists.usual_probes());
    return parts <= probes || parts == 1 ? parts : parts - parts % probes;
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
ExactScan plan_exact_scan(const Job& job, const RowCosts& costs, QueryList list, int scorer_bytes,
                          int resident_blocks);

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
  for (int i = lane_id(); i < (lists.probe_scores ? 0 : probe); i += kWarp)  // chosen ones differ
    repeated |= lists.probed(query * lists.nprobe + i) == list;
  return {list, __any_sync(kAllLanes, repeated) ? RowRange{} : rows};
}

// `new_query` holds until the scorer has entered one of the query's lists.
template <bool kIsPlain, class Scorer>
__device__ void offer_rows(const Problem& problem, int64_t query, const Visit& visit,
                           Scorer& scorer, bool& new_query, Selection& selection) {
  const bool sifts = !kIsPlain && problem.conditions.count > 0;
  const uint32_t* picks = kIsPlain ? nullptr : problem.lists.picks;
  const int longest = sifts ? Sieve::kPerThread * ExactScan::kThreads : 1 << 30;
  bool is_entered = false;
  const auto enter = [&] {
    if (picks == nullptr && !sifts) scorer.prefetch(visit.rows);
    scorer.enter(query, visit.list, new_query);
    is_entered = true, new_query = false;
  };
  if (kIsPlain) enter();
  for (int64_t first = visit.rows.begin; first < visit.rows.end; first += longest) {
    const RowRange stretch{first, min(visit.rows.end, first + longest)};
    const Sieve sieve = sifts ? Sieve::of(problem, query, stretch) : Sieve{};
    const int total = sifts ? sieve.total : static_cast<int>(stretch.size());
    if (sifts && picks == nullptr) sieve.send_for(first, scorer);
    if (!kIsPlain && !is_entered && total > 0) enter();
    for (int done = 0, count; done < total; done += count) {
      uint32_t* queue = dynamic_shared<uint32_t>() + scorer.shared_bytes() / sizeof(uint32_t);
      count = sifts ? sieve.fill(problem.lists, first, done, queue) : total;
      const uint32_t* listed = sifts ? queue : picks ? picks + first : nullptr;
      const auto row_at = [&, row = static_cast<uint32_t>(first)](int i) {
        return sifts || picks ? listed[i] : row + i;
      };
      // A warp goes through its rows from the last, so it asks for the next ones early.
      const auto grade_at = [&](int i, int lanes) {
        if (!sifts && i >= ExactScan::kThreads) scorer.send_for(row_at(i - ExactScan::kThreads));
        return scorer.grade(query, visit.list, row_at(i), lanes);
      };
      selection.offer<Scorer::kUnroll>(
          count, problem.mask && !sifts ? problem.mask + first : nullptr, grade_at, row_at);
    }
  }
}

// kIsPlain: the search has no filter but a mask, and does not count. That spares registers.
template <bool kIsPlain, class Scorer>
__device__ void scan_exactly(const ExactScan& scan, Scorer scorer, Visit* visits) {
  constexpr int kWarps = ExactScan::kThreads / kWarp;
  const int64_t queries = scan.queries();
  if (queries == 0) return;
  const Problem& problem = scan.problem;
  const Lists& lists = problem.lists;
  const bool counts = !kIsPlain && problem.results.counts != nullptr;
  const int parts = scan.parts(queries),
            probe_parts = max(1, min(static_cast<int>(lists.usual_probes()), parts));
  scorer.open();
  for (int64_t item = blockIdx.x; item < queries * parts; item += gridDim.x) {
    const int64_t index = parts == 1 ? item : static_cast<uint32_t>(item) / parts,
                  query = scan.query(index);
    if (!kIsPlain && problem.has_gathered(query)) continue;
    const int part = static_cast<int>(item - index * parts);
    const Key last = scan.begin > 0 ? problem.results.read(query, scan.begin - 1) : 0;
    const int first_byte = scorer.shared_bytes() + (kIsPlain ? 0 : ExactScan::queue_bytes(problem));
    Selection selection(dynamic_shared<char>() + first_byte, scan.k,
                        last + (scan.begin > 0 && last != kNoKey));
    if (counts) {
      const Grade end = problem.results.first_uncounted(query);
      if (end == 0) continue;
      selection.only_count(end);
    }
    bool new_query = true;
    const int nprobe = kIsPlain ? static_cast<int>(lists.nprobe) : lists.probes_of(query);
    const int probes =
        last == kNoKey ? 0 : ceil_div(max(nprobe - part % probe_parts, 0), probe_parts);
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
      if (!kIsPlain && (i + 1) % kWarps > 0 && i + 1 < probes)
        Sieve::prefetch(problem, visits[(i + 1) % kWarps].rows);
      if (visit.rows.size() > 0)
        offer_rows<kIsPlain>(problem, query, visit, scorer, new_query, selection);
    }
    if (counts) {
      const unsigned counted = __reduce_add_sync(kAllLanes, selection.counted());
      if (lane_id() == 0)
        atomicAdd(reinterpret_cast<unsigned long long*>(problem.results.counts + query), counted);
      continue;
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
__global__ void __launch_bounds__(ExactScan::kThreads, Scorer::kResidentBlocks)
    exact_scan_kernel(const __grid_constant__ ExactScan scan, Scorer scorer) {
  __shared__ Visit visits[ExactScan::kThreads / kWarp];
  const Problem& problem = scan.problem;
  if (problem.conditions.count == 0 && !problem.lists.is_widened() &&
      problem.results.counts == nullptr)
    return scan_exactly<true>(scan, scorer, visits);
  scan_exactly<false>(scan, scorer, visits);
}

template <class Scorer>
void exact_scan(const Job& job, const RowCosts& costs, const Scorer& scorer, QueryList list) {
  const auto& [context, device, problem] = job;
  ExactScan scan =
      plan_exact_scan(job, costs, list, scorer.shared_bytes(), Scorer::kResidentBlocks);
  const int64_t k = problem.results.k,
                found_at_most = std::clamp<int64_t>(problem.lists.rows, 1, k);
  // A list is mostly empty, so it gets only as many blocks as run at once.
  const int64_t blocks =
      list.count ? 2 * device.processors : problem.queries * scan.parts(problem.queries);
  const int shared_bytes = scorer.shared_bytes() + ExactScan::shared_bytes(problem, scan.k);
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
