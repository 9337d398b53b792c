#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/scaled_scorer.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kMostThreads = 512;

struct Candidates {
  const int64_t* rows;  // (queries, each)
  int64_t queries;
  int each;
  int64_t stored;
};

// A block a query. It finds `round` places of the results at a time.
template <int kBits>
__global__ void __launch_bounds__(kMostThreads)
    refine_kernel(const __grid_constant__ Candidates candidates,
                  const __grid_constant__ Results results, int round,
                  const __grid_constant__ ScaledScorer<kBits> scorer) {
  for (int64_t query = blockIdx.x; query < candidates.queries; query += gridDim.x) {
    const int64_t* rows = candidates.rows + query * candidates.each;
    const auto row_at = [&](int i) { return static_cast<uint32_t>(rows[i]); };
    const auto grade_at = [&](int i, int lanes) {
      const bool real = rows[i] >= 0 && rows[i] < candidates.stored;
      if (!__any_sync(kAllLanes, real)) return kNoGrade;
      const Grade grade = scorer.grade(query, 0, real ? row_at(i) : 0, lanes);
      return real ? grade : kNoGrade;
    };
    Key first = 0;
    for (int64_t begin = 0; begin < results.k; begin += round) {
      Selection selection(dynamic_shared<char>(), round, first);
      selection.offer(candidates.each, nullptr, grade_at, row_at);
      const SortedKeys best = selection.finish();
      const bool is_last =
          best.count < round || begin + round >= min(results.k, int64_t{candidates.each});
      results.write(query, begin, is_last ? results.k : begin + round, best);
      if (is_last) break;
      first = best.keys[round - 1] + 1;
    }
  }
}

}  // namespace
}  // namespace cuda

void refine(CudaContext& context, const Refinement& args) {
  using namespace cuda;
  const Device device = Device::current();
  const int each = narrow_size(args.each, "k * refine");
  int round = static_cast<int>(
      std::clamp<int64_t>(std::min(args.top.k, args.each), 1, ExactScan::kLargestRound));
  while (Selection::shared_bytes(round, kMostThreads) > device.block_shared_bytes)
    round = ceil_div(round, 2);
  // Few queries get a warp for every few candidates, and many a lane for each.
  const int64_t to_fill = std::min(8 * args.each, kMostThreads * device.processors / args.count);
  const int threads = power_of_two(std::max(args.each / 2, to_fill), kWarp, kMostThreads);

  const FineVectors& fine = args.vectors;
  const FloatQueries queries(args.queries, fine.centre, fine.dim, args.metric);
  const ScalarCodes vectors{
      static_cast<const uint8_t*>(fine.values), fine.scales, {fine.dim, fine.bits}};
  with_bits<8, 16>(fine.bits, [&](auto bits) {
    launch(context, refine_kernel<bits>,
           {args.count, threads, Selection::shared_bytes(round, threads)},
           {args.candidates, args.count, each, args.rows}, {args.top, args.metric}, round,
           {queries, vectors});
  });
}

}  // namespace torchpq
