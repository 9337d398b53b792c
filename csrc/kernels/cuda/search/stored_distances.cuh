// Between a few Hamming queries and a batch worth the bounded scan's launches, all distances are
// stored first: each row is then read once for several queries.
#pragma once

#include "kernels/cuda/search/binary_codes.cuh"
#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {

struct StoredDistances : Scorer {
  static constexpr int kUnroll = Selection::kPerThread;
  static constexpr int kQueriesTogether = 8, kThreads = 256;
  static constexpr RowCosts kCosts{.exact_row = 0.25};

  uint16_t* distances;  // (queries, rows)
  int64_t rows;

  // Of storing and then selecting; infinite if the distances are too many or too large.
  static double cycles(const Device& device, const Problem& problem, int chunks) {
    constexpr int64_t kMostCount = 1 << 26;
    const int64_t rows = problem.lists.rows;
    if (rows == 0 || problem.queries > kMostCount / rows || chunks > UINT16_MAX / 128)
      return INFINITY;
    return launch_cycles(device) + exact_scan_cycles(problem, kCosts) +
           0.26 * chunks * rows * round_up<int64_t>(problem.queries, kQueriesTogether);
  }

  __device__ Grade grade(int64_t query, int, uint32_t row, int) const {
    return distances[static_cast<uint32_t>(query * rows) + row];
  }
};

template <int kAlignment>
__global__ void __launch_bounds__(StoredDistances::kThreads)
    store_distances_kernel(HammingScorer<kAlignment> pair, int64_t queries,
                           StoredDistances stored) {
  constexpr int kTogether = StoredDistances::kQueriesTogether;
  const int groups = ceil_div<int>(queries, kTogether), first = blockIdx.x % groups * kTogether;
  const int chunks = pair.codes.chunks();
  uint4* own = dynamic_shared<uint4>();  // (chunks, kTogether)
  pair.open();
  for (int i = threadIdx.x; i < chunks * kTogether; i += blockDim.x) {
    own[i] = pair.queries.template chunk<kAlignment>(
        min(int64_t{first} + i % kTogether, queries - 1), i / kTogether);
  }
  __syncthreads();
  const int64_t row = int64_t{blockIdx.x / groups} * blockDim.x + threadIdx.x;
  if (row >= stored.rows) return;
  int distances[kTogether] = {};

#pragma unroll 2
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint4 bits = pair.codes.template chunk<kAlignment>(row, chunk);
    for (int i = 0; i < kTogether; ++i)
      distances[i] += count_differences(bits, own[chunk * kTogether + i]);
  }
  for (int i = 0; i < kTogether; ++i) {
    if (first + i < queries)
      stored.distances[(first + i) * stored.rows + row] = static_cast<uint16_t>(distances[i]);
  }
}

template <int kAlignment>
StoredDistances store_distances(CudaContext& context, const Problem& problem,
                                const HammingScorer<kAlignment>& scorer) {
  constexpr int kTogether = StoredDistances::kQueriesTogether, kThreads = StoredDistances::kThreads;
  const int64_t queries = problem.queries, rows = problem.lists.rows;
  const StoredDistances stored{{}, context.scratch<uint16_t>(queries * rows), rows};
  const int64_t blocks = ceil_div<int64_t>(queries, kTogether) * ceil_div<int64_t>(rows, kThreads);
  launch(context, store_distances_kernel<kAlignment>,
         {blocks, kThreads, scorer.codes.chunks() * kTogether * 16}, scorer, queries, stored);
  return stored;
}

}  // namespace torchpq::cuda
