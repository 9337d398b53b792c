#include "kernels/cuda/search/schedule.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kCountWarps = 8;
constexpr int kWindowLists = 1 << 15;
constexpr int kSumThreads = 1024;
constexpr int kPairsEach = 8;
constexpr int kFew =
    kPairsEach * kSumThreads;  // lists and pairs, that a block can count for itself

// A warp a query. A bitmap over a window of the lists finds repeated probes.
__global__ void count_pairs_kernel(const __grid_constant__ Problem problem,
                                   const __grid_constant__ Grouping grouping) {
  __shared__ uint32_t bitmaps[kCountWarps][kWindowLists / 32];
  uint32_t* seen = bitmaps[warp_id()];
  const Lists& lists = problem.lists;
  const int64_t query = grid_thread() / kWarp;
  if (query >= problem.queries) return;
  for (int64_t window = 0; window < lists.count; window += kWindowLists) {
    const int width = static_cast<int>(min(lists.count - window, int64_t{kWindowLists}));
    for (int i = lane_id(); i < ceil_div(width, 32); i += kWarp) seen[i] = 0;
    __syncwarp();
    for (int64_t probe = lane_id(); probe < lists.nprobe; probe += kWarp) {
      const int64_t pair = query * lists.nprobe + probe, list = lists.probed(pair),
                    offset = list - window;
      if (list < 0) grouping.pair_ranks[pair] = -1;
      if (offset < 0 || offset >= width) continue;
      const uint32_t bit = 1u << offset % 32;
      const bool repeated = atomicOr(&seen[offset / 32], bit) & bit;
      grouping.pair_ranks[pair] =
          repeated ? -1
                   : static_cast<int>(atomicAdd(&grouping.list_pairs[list * kCounterStride], 1));
    }
    __syncwarp();
  }
}

// A block counts its kFew pairs from `first` on into shared memory, and gives each of a thread's
// its list and its rank among those.
__device__ void count_in_block(const Lists& lists, int64_t first, int64_t pairs,
                               int2 (&own)[kPairsEach]) {
  int* counts = dynamic_shared<int>();
#pragma unroll
  for (int i = 0; i < kPairsEach; ++i) {
    const int64_t pair = first + i * kSumThreads + threadIdx.x;
    own[i].x = pair < pairs ? lists.probed(pair) : -1;
  }
  for (int list = threadIdx.x; list < lists.count; list += kSumThreads) counts[list] = 0;
  __syncthreads();
  for (auto& [list, rank] : own) rank = list < 0 ? -1 : atomicAdd(counts + list, 1);
  __syncthreads();
}

__device__ void store_ranks(const Grouping& grouping, int64_t first, int64_t pairs,
                            const int2 (&own)[kPairsEach]) {
#pragma unroll
  for (int i = 0; i < kPairsEach; ++i) {
    const int64_t pair = first + i * kSumThreads + threadIdx.x;
    if (pair < pairs) grouping.pair_ranks[pair] = own[i].y;
  }
}

// This and the next are for the probes that a search has chosen itself, which never repeat.
__global__ void count_distinct_pairs_kernel(const __grid_constant__ Problem problem,
                                            const __grid_constant__ Grouping grouping) {
  const int64_t pair = grid_thread();
  if (pair >= problem.queries * problem.lists.nprobe) return;
  const int list = problem.lists.probed(pair);
  grouping.pair_ranks[pair] =
      list < 0 ? -1 : static_cast<int>(atomicAdd(&grouping.list_pairs[list * kCounterStride], 1));
}

// Where a block has several pairs of a list, one atomic serves them all.
__global__ void __launch_bounds__(kSumThreads)
    count_crowded_pairs_kernel(const __grid_constant__ Lists lists,
                               const __grid_constant__ Grouping grouping, int64_t pairs) {
  int2 own[kPairsEach];
  count_in_block(lists, int64_t{blockIdx.x} * kFew, pairs, own);
  int* counts = dynamic_shared<int>();
  for (int list = threadIdx.x; list < lists.count; list += kSumThreads)
    counts[list] = atomicAdd(&grouping.list_pairs[list * kCounterStride], counts[list]);
  __syncthreads();
  for (auto& [list, rank] : own) rank += list < 0 ? 0 : counts[list];
  store_ranks(grouping, int64_t{blockIdx.x} * kFew, pairs, own);
}

// Three blocks: the prefix sums of each pass's items, and of the pairs. Unless `few_pairs` is 0,
// they count those first.
__global__ void __launch_bounds__(kSumThreads)
    sum_lists_kernel(const __grid_constant__ Lists lists, const __grid_constant__ Grouping grouping,
                     int few_pairs) {
  const bool of_pairs = blockIdx.x == 2;
  if (few_pairs > 0) {
    int2 own[kPairsEach];
    count_in_block(lists, 0, few_pairs, own);
    if (of_pairs) store_ranks(grouping, 0, few_pairs, own);
  }

  int64_t carried = 0;
  for (int64_t first = 0; first <= lists.count; first += kSumThreads) {
    const int64_t list = first + threadIdx.x;
    int64_t own = 0;
    if (list < lists.count) {
      const int pairs = few_pairs > 0
                            ? dynamic_shared<int>()[list]
                            : static_cast<int>(grouping.list_pairs[list * kCounterStride]);
      own = of_pairs ? pairs : count_items(grouping.passes[blockIdx.x], pairs, lists.rows_of(list));
    }
    const auto [through, total] = sum_through_thread(own);
    const int64_t before = carried + through - own;
    carried += total;
    if (list > lists.count) continue;
    if (of_pairs)
      grouping.first_pair[list] = static_cast<int>(before);
    else
      grouping.first_item[blockIdx.x][list] = before;
  }
}

}  // namespace

char* Grouping::lay_out(Arena& arena, const Lists& lists, int64_t queries) {
  if (!lists.is_grouped()) return arena.next();
  arena.take(list_pairs, lists.count * kCounterStride);
  char* zeroed_end = arena.next();
  arena.take(pair_ranks, queries * lists.nprobe);
  arena.take(first_pair, lists.count + 1);
  for (int64_t*& of_pass : first_item) arena.take(of_pass, lists.count + 1);
  return zeroed_end;
}

void group_pairs(CudaContext& context, const Problem& problem, const Grouping& grouping) {
  const Lists& lists = problem.lists;
  if (!lists.is_grouped()) return;
  const int64_t pairs = problem.queries * lists.nprobe;
  const bool are_distinct = lists.probe_scores != nullptr || lists.flat();
  const bool are_few = are_distinct && pairs > 0 && std::max(pairs, lists.count) <= kFew;
  if (!are_distinct) {
    launch(context, count_pairs_kernel,
           {ceil_div<int64_t>(problem.queries, kCountWarps), kCountWarps * kWarp}, problem,
           grouping);
  } else if (!are_few && 4 * lists.count <= kFew) {
    launch(context, count_crowded_pairs_kernel,
           {ceil_div<int64_t>(pairs, kFew), kSumThreads, 4 * lists.count}, lists, grouping, pairs);
  } else if (!are_few) {
    launch(context, count_distinct_pairs_kernel, thread_each(pairs), problem, grouping);
  }
  launch(context, sum_lists_kernel, {3, kSumThreads, are_few ? 4 * lists.count : 0}, lists,
         grouping, are_few ? static_cast<int>(pairs) : 0);
}

}  // namespace torchpq::cuda
