#include "kernels/cuda/search/arena.cuh"
#include "kernels/cuda/search/copies.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostLists = 1 << 14;  // that one block goes through
constexpr int kMostSuspects = 15, kSuspectThreads = 1024;

struct Suspects {
  unsigned count;
  int lists[kMostSuspects];
};

struct Copies {
  Lists lists;
  RawRows rows;
  int64_t k;
  int64_t* ends;
  Suspects* suspects;
};

// One block shortens the long lists that end as they begin.
__global__ void __launch_bounds__(kSuspectThreads)
    suspect_lists_kernel(const __grid_constant__ Copies job) {
  constexpr int kCompared = 16;  // bytes
  __shared__ unsigned found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  for (int list = threadIdx.x; list < job.lists.count; list += kSuspectThreads) {
    const RowRange rows = job.lists.rows_of(list);
    job.ends[list] = rows.end;
    if (rows.size() <= job.k || rows.size() * job.lists.count < job.lists.rows) continue;
    const auto* first = static_cast<const uint8_t*>(job.rows.data) + rows.begin * job.rows.bytes;
    const uint8_t* last = first + (rows.size() - 1) * job.rows.bytes;
    bool differs = false;
#pragma unroll
    for (int i = 0; i < kCompared; ++i) differs |= i < job.rows.bytes && first[i] != last[i];
    if (differs) continue;
    const unsigned place = atomicAdd(&found, 1);
    if (place < kMostSuspects)
      job.suspects->lists[place] = list, job.ends[list] = rows.begin + job.k;
  }
  __syncthreads();
  if (threadIdx.x == 0) job.suspects->count = min(found, kMostSuspects);
}

// In this thread's share of the rows: whether one is not the same as the next.
template <class Word>
__device__ bool finds_difference(const void* data, int64_t bytes, RowRange rows) {
  const int64_t width = bytes / sizeof(Word);
  const Word* words = static_cast<const Word*>(data) + rows.begin * width;
  bool differs = false;
#pragma unroll 8
  for (int64_t i = grid_thread(); i < (rows.size() - 1) * width; i += grid_threads())
    differs |= words[i] != words[i + width];
  return differs;
}

// All blocks give a suspect its rows back if any of them differ.
__global__ void check_suspects_kernel(const __grid_constant__ Copies job, bool in_words) {
  const auto& [data, bytes, scales] = job.rows;
  for (unsigned i = 0; i < job.suspects->count; ++i) {
    const int list = job.suspects->lists[i];
    const RowRange rows = job.lists.rows_of(list);
    const bool differs = (in_words ? finds_difference<uint32_t>(data, bytes, rows)
                                   : finds_difference<uint8_t>(data, bytes, rows)) ||
                         (scales != nullptr && finds_difference<uint32_t>(scales, 4, rows));
    if (__syncthreads_or(differs) && threadIdx.x == 0) job.ends[list] = rows.end;
  }
}

}  // namespace

void drop_copies(Job& job, const RawRows& rows) {
  Problem& problem = job.problem;
  Lists& lists = problem.lists;
  if (problem.mask != nullptr || problem.conditions.count > 0 || lists.picks != nullptr ||
      problem.results.counts != nullptr || lists.count > kMostLists) {
    return;
  }
  Copies copies{lists, rows, problem.results.k};
  Arena::allocate(job.context, [&](Arena& arena) {
    arena.take(copies.ends, lists.count);
    arena.take(copies.suspects, 1);
  });
  launch(job.context, suspect_lists_kernel, {1, kSuspectThreads}, copies);
  launch(job.context, check_suspects_kernel, {2 * job.device.processors, 512}, copies,
         rows.bytes % 4 == 0 && aligned(rows.data, 4));
  lists.ends = copies.ends;
  if (is_counting) tally("suspects", fetched(job.context, &copies.suspects->count, 1)[0]);
}

}  // namespace torchpq::cuda
