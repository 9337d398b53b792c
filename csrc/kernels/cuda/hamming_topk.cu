#include "kernels/cuda/search/binary_rows.cuh"
#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/hamming_topk.h"

namespace torchpq {
namespace cuda {
namespace {

// A thread a chunk.
__global__ void prepare_queries_kernel(BinaryCodes queries, int64_t first_query, int64_t count,
                                       const __grid_constant__ Workspace workspace) {
  const int chunks = 4 * workspace.plan.steps, query = static_cast<int>(grid_thread()) / chunks,
            chunk = static_cast<int>(grid_thread()) % chunks;
  if (query >= count) return;
  queries.open();
  const BinaryRows::Decoder<1> decoder{queries};
  const uint4 bits = decoder.decode(decoder.fetch(first_query + query, chunk), chunk);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  for (int i = 0; i < 4; ++i) workspace.store_word(query, chunk / 4, chunk % 4 * 4 + i, words[i]);
  if (chunk == 0) workspace.enter_pair(query, query, {});
}

// Between a few queries and a batch worth the bounded scan's launches, all distances are stored
// first: each row is then read once for several queries.
struct StoredDistances : Scorer {
  static constexpr int kUnroll = Selection::kPerThread;
  static constexpr int kQueriesTogether = 8, kThreads = 256;
  static constexpr int64_t kMostCount = 1 << 26;

  uint16_t* distances;  // (queries, rows)
  int64_t rows;

  __device__ Grade grade(int64_t query, int, uint32_t row, int) const {
    return distances[static_cast<uint32_t>(query * rows) + row];
  }
};

template <int kAlignment>
__global__ void __launch_bounds__(StoredDistances::kThreads)
    store_distances_kernel(HammingScorer<kAlignment> pair, int64_t queries,
                           StoredDistances stored) {
  constexpr int kTogether = StoredDistances::kQueriesTogether;
  const int groups = ceil_div<int>(queries, kTogether), first = blockIdx.x % groups * kTogether,
            chunks = pair.codes.chunks();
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

// A block a query. Keys swap their halves to sort by row; if there are too many for shared memory,
// they borrow the place of the indices.
__global__ void __launch_bounds__(1024)
    order_by_row_kernel(TopK<int32_t> top, int64_t count, bool in_shared) {
  for (int64_t query = blockIdx.x; query < top.queries; query += gridDim.x) {
    int64_t* indices = top.indices + query * top.k;
    int32_t* distances = top.scores + query * top.k;
    Key* keys = in_shared ? dynamic_shared<Key>() : reinterpret_cast<Key*>(indices);
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
      keys[i] = make_key(static_cast<uint32_t>(indices[i]), distances[i]);
    if (in_shared)
      sort_in_place(dynamic_shared<Key>(), static_cast<int>(count));
    else
      sort_in_place(keys, count);
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
      const Key key = keys[i];
      distances[i] = static_cast<int32_t>(row_of(key));
      indices[i] = distances[i] == INT32_MAX ? -1 : int64_t{grade_of(key)};
    }
  }
}

void order_by_row(CudaContext& context, const Device& device, const TopK<int32_t>& top) {
  const int64_t count = std::min(top.k, top.rows), bytes = count * sizeof(Key);
  const bool in_shared = bytes <= device.block_shared_bytes;
  launch(context, order_by_row_kernel,
         {top.queries, power_of_two(count / 2, kWarp, 1024), in_shared ? bytes : 0}, top, count,
         in_shared);
}

template <int kAlignment>
void search_bits(CudaContext& context, const Device& device, const HammingTopk& args,
                 const HammingScorer<kAlignment>& scorer) {
  const TopK<int32_t>& top = args.top;
  const Problem problem{top.queries, {top.rows}, top.mask, Results(top)};
  const BinaryCodes &queries = scorer.queries, &codes = scorer.codes;

  const double row = 0.3 + codes.chunks() * 0.5;
  const RowCosts costs{
      row, 0, row + 2, 2 + row, ceil_div<int64_t>(8 * args.bytes, BinaryRows::kStepBits), false},
      stored_costs{0.25};
  const double streaming = exact_scan_cycles(problem, costs);
  constexpr int kTogether = StoredDistances::kQueriesTogether;
  const bool storable = top.rows > 0 && top.queries <= StoredDistances::kMostCount / top.rows &&
                        8 * args.bytes <= UINT16_MAX;
  const double storing =
      !storable ? INFINITY
                : launch_cycles(device) + exact_scan_cycles(problem, stored_costs) +
                      0.26 * codes.chunks() * top.rows * round_up<int64_t>(top.queries, kTogether);

  if (const auto plan = plan_bounded_scan(device, problem, costs, std::min(streaming, storing))) {
    const QueryList left = bounded_scan(
        context, device, problem, *plan,
        [&](const Problem& batch, int64_t first, const Workspace& workspace) {
          launch(context, prepare_queries_kernel, thread_each(batch.queries * 4 * plan->steps),
                 queries, first, batch.queries, workspace);
        },
        BinaryRows{codes}, HammingBound{static_cast<uint32_t>(plan->steps * BinaryRows::kStepBits)},
        scorer);
    exact_scan(context, device, problem, costs, scorer, left);
  } else if (storing < streaming) {
    const StoredDistances stored{{}, context.scratch<uint16_t>(top.queries * top.rows), top.rows};
    const int64_t blocks = ceil_div<int64_t>(top.queries, kTogether) *
                           ceil_div<int64_t>(top.rows, StoredDistances::kThreads);
    launch(context, store_distances_kernel<kAlignment>,
           {blocks, StoredDistances::kThreads, codes.chunks() * kTogether * 16}, scorer,
           top.queries, stored);
    exact_scan(context, device, problem, stored_costs, stored);
  } else {
    exact_scan(context, device, problem, costs, scorer);
  }
}

}  // namespace
}  // namespace cuda

void hamming_topk(CudaContext& context, const HammingTopk& args) {
  const auto device = cuda::Device::current();
  const cuda::BinaryCodes queries(args.queries, args.top.queries, args.bytes),
      codes(args.codes, args.top.rows, args.bytes);
  cuda::with_alignment(std::min(queries.alignment(), codes.alignment()), [&](auto alignment) {
    cuda::search_bits(context, device, args, cuda::HammingScorer<alignment>(queries, codes));
  });
  if (!args.sorted) cuda::order_by_row(context, device, args.top);
}

}  // namespace torchpq
