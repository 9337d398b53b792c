#include "kernels/cuda/search/binary_rows.cuh"
#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/hamming_topk.h"

namespace torchpq {
namespace cuda {
namespace {

// A warp a query.
__global__ void prepare_queries_kernel(BinaryRows queries, int64_t first_query, int64_t count,
                                       const __grid_constant__ Workspace workspace) {
  const int query = static_cast<int>(grid_thread() / kWarp);
  if (query >= count) return;
  queries.open();
  int ones = 0;
  for (int chunk = lane_id(); chunk < 4 * workspace.plan.steps; chunk += kWarp) {
    const uint4 bits = queries.fetch(first_query + query, chunk);
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    for (int i = 0; i < 4; ++i) workspace.store_word(query, 4 * chunk + i, words[i]);
    ones += count_ones(bits);
  }
  ones = sum_over_lanes(ones, kWarp);
  if (lane_id() == 0) workspace.terms[query] = {__int_as_float(ones), 0, 0, 0};
}

// Between a few queries and a batch worth the bounded scan's launches, all distances are stored
// first: each row is then read once for several queries.
struct StoredDistances : StatelessScorer {
  static constexpr int lanes = 1, kQueriesTogether = 8, kThreads = 256;
  static constexpr int64_t kMostCount = 1 << 26;

  uint16_t* distances;  // (queries, rows)
  int64_t rows;

  __device__ Grade grade(int64_t query, int64_t, int64_t row) const {
    return distances[query * rows + row];
  }
};

__global__ void __launch_bounds__(StoredDistances::kThreads)
    store_distances_kernel(HammingScorer pair, int64_t queries, StoredDistances stored) {
  constexpr int kTogether = StoredDistances::kQueriesTogether;
  const int groups = ceil_div<int>(queries, kTogether), first = blockIdx.x % groups * kTogether,
            chunks = pair.codes.chunks();
  uint4* own = dynamic_shared<uint4>();  // (chunks, kTogether)
  pair.open();
  for (int i = threadIdx.x; i < chunks * kTogether; i += blockDim.x) {
    own[i] = pair.queries.fetch(min(int64_t{first} + i % kTogether, queries - 1), i / kTogether);
  }
  __syncthreads();
  const int64_t row = int64_t{blockIdx.x / groups} * blockDim.x + threadIdx.x;
  if (row >= stored.rows) return;
  int distances[kTogether] = {};
#pragma unroll 2
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint4 bits = pair.codes.fetch(row, chunk);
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
    sort_keys(keys, count);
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

void search_bits(CudaContext& context, const Device& device, const HammingTopk& args) {
  const TopK<int32_t>& top = args.top;
  const Problem problem{top.queries, {top.rows}, top.mask, Results(top)};
  const BinaryRows queries(args.queries, top.queries, args.bytes),
      codes(args.codes, top.rows, args.bytes);
  const HammingScorer scorer(queries, codes);

  const double row = 0.3 + codes.chunks() * 0.5;
  const RowCosts costs{row, 0, row + 2, 15, ceil_div<int64_t>(args.bytes, kStepBytes), 0, false};
  const double streaming = exact_scan_cycles(problem, costs);
  constexpr int kTogether = StoredDistances::kQueriesTogether;
  const bool storable = top.rows > 0 && top.queries <= StoredDistances::kMostCount / top.rows &&
                        8 * args.bytes <= UINT16_MAX;
  const double storing =
      !storable ? INFINITY
                : launch_cycles(device) + exact_scan_cycles(problem, {0.35}) +
                      0.26 * codes.chunks() * top.rows * round_up<int64_t>(top.queries, kTogether);

  if (const auto plan = plan_bounded_scan(device, problem, costs, std::min(streaming, storing))) {
    const QueryList left = bounded_scan(
        context, device, problem, *plan,
        [&](const Problem& batch, int64_t first, const Workspace& workspace) {
          launch(context, prepare_queries_kernel, thread_each(batch.queries * kWarp), queries,
                 first, batch.queries, workspace);
        },
        [&](const ProductScan& scan) { scan_products(context, scan, codes, HammingBound{}); },
        scorer);
    exact_scan(context, device, problem, scorer, left);
  } else if (storing < streaming) {
    const StoredDistances stored{{}, context.scratch<uint16_t>(top.queries * top.rows), top.rows};
    const int64_t blocks = ceil_div<int64_t>(top.queries, kTogether) *
                           ceil_div<int64_t>(top.rows, StoredDistances::kThreads);
    launch(context, store_distances_kernel,
           {blocks, StoredDistances::kThreads, codes.chunks() * kTogether * 16}, scorer,
           top.queries, stored);
    exact_scan(context, device, problem, stored);
  } else {
    exact_scan(context, device, problem, scorer);
  }
}

}  // namespace
}  // namespace cuda

void hamming_topk(CudaContext& context, const HammingTopk& args) {
  const auto device = cuda::Device::current();
  cuda::search_bits(context, device, args);
  if (!args.sorted) cuda::order_by_row(context, device, args.top);
}

}  // namespace torchpq
