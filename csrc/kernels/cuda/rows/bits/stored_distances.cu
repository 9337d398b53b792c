#include "kernels/cuda/rows/bits/stored_distances.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarpRows = 16, kProducts = 4, kWarpQueries = 8 * kProducts;

// A warp for each 16 rows and 32 queries. Lane 4g + t reads every fourth chunk of rows 2g and
// 2g + 1, and of the g-th query of each eight, straight into operands.
template <int kAlignment>
__global__ void store_distances_kernel(ByteRows queries, int count, ByteRows codes, int rows,
                                       const bool* mask, StoredDistances stored) {
  constexpr int kTogether = kAlignment == 16 ? 4 : 1;
  const int groups = ceil_div(count, kWarpQueries), g = lane_id() / 4, t = lane_id() % 4;
  const int first_query = blockIdx.x % groups * kWarpQueries;
  const int row = (blockIdx.x / groups * (blockDim.x / kWarp) + warp_id()) * kWarpRows + 2 * g;
  if (row >= stored.stride) return;
  if (kAlignment == 1) queries.open(), codes.open();
  int sums[kProducts][4] = {};
#pragma unroll 1
  for (int first = t; first - t < codes.chunks(); first += 4 * kTogether) {
    uint4 bits[kTogether][2];
#pragma unroll
    for (int i = 0; i < 2 * kTogether; ++i)
      bits[i / 2][i % 2] = codes.chunk<kAlignment>(min(row + i % 2, rows - 1), first + i / 2 * 4);
#pragma unroll
    for (int i = 0; i < kTogether * kProducts; ++i) {
      const int step = i / kProducts, product = i % kProducts;
      if (first - t + 4 * step >= codes.chunks() || first_query + 8 * product >= count) continue;
      const uint4 query = queries.chunk<kAlignment>(min(first_query + 8 * product + g, count - 1),
                                                    first + 4 * step);
      const auto add_differences = [&](uint4 a, uint32_t b0, uint32_t b1) {
        mma<Operands::kBits>(sums[product], a, ~b0, ~b1);
        mma<Operands::kBits>(sums[product], {~a.x, ~a.y, ~a.z, ~a.w}, b0, b1);
      };
      const uint4 upper = bits[step][0], lower = bits[step][1];
      add_differences({upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
      add_differences({upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
    }
  }
  uint32_t absent = 0;
  for (int h = 0; h < 2; ++h) {
    if (row + h >= rows || (mask != nullptr && !mask[row + h]))
      absent |= uint32_t{StoredDistances::kNone} << 16 * h;
  }
#pragma unroll
  for (int i = 0; i < 2 * kProducts; ++i) {
    const int query = first_query + i / 2 * 8 + 2 * t + i % 2;
    if (query >= count) continue;
    *reinterpret_cast<uint32_t*>(stored.distances + query * stored.stride + row) =
        sums[i / 2][i % 2] | sums[i / 2][2 + i % 2] << 16 | absent;
  }
}

}  // namespace

double StoredDistances::cycles(const Device& device, const Problem& problem, int chunks,
                               int step_price) {
  constexpr int64_t kMostCount = 1 << 26;
  const int64_t rows = round_up<int64_t>(problem.lists.rows, kWarpRows), queries = problem.queries;
  if (rows == 0 || queries > kMostCount / rows || chunks > kNone / 128) return INFINITY;
  const double reading = 0.3 + 0.5 * chunks * ceil_div<int64_t>(queries, kWarpQueries);
  const double multiplying = 0.1 * step_price * round_up(chunks, 4) * ceil_div<int64_t>(queries, 8);
  return launch_cycles(device) + exact_scan_cycles(problem, kCosts) +
         rows * (reading + multiplying + 0.15 * queries);
}

StoredDistances store_distances(CudaContext& context, const ByteRows& queries, int64_t count,
                                const ByteRows& codes, int64_t rows, const bool* mask) {
  constexpr int kThreads = 128;
  tally("stored_distances");
  const int64_t stride = round_up<int64_t>(rows, kWarpRows);
  const StoredDistances stored{{}, context.scratch<uint16_t>(count * stride), stride};
  const int64_t blocks = ceil_div<int64_t>(count, kWarpQueries) *
                         ceil_div<int64_t>(rows, kThreads / kWarp * kWarpRows);
  with_alignment(std::min(queries.alignment(), codes.alignment()), [&](auto alignment) {
    launch(context, store_distances_kernel<alignment>, {blocks, kThreads}, queries, count, codes,
           rows, mask, stored);
  });
  return stored;
}

}  // namespace torchpq::cuda
