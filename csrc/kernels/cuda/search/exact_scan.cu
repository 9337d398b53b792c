#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostMergeThreads = 1024;

__global__ void __launch_bounds__(kMostMergeThreads)
    merge_parts_kernel(const __grid_constant__ ExactScan scan) {
  const int64_t queries = scan.queries();
  if (queries == 0 || scan.parts(queries) == 1) return;
  const int count = scan.parts(queries) * Selection::kept(scan.k);
  Key* keys = dynamic_shared<Key>();
  for (int64_t i = blockIdx.x; i < queries; i += gridDim.x) {
    const Key* partial = scan.partial + i * count;
    Selection best(keys, scan.k);
    best.offer(count, 1, [&](int64_t j) { return partial[j]; });
    scan.problem.results.write(scan.query(i), scan.begin, scan.end, keys, best.finish());
  }
}

}  // namespace

ExactScan plan_exact_scan(CudaContext& context, const Device& device, const Problem& problem,
                          QueryList list, int scorer_bytes, int lanes) {
  const Lists& lists = problem.lists;
  int k = static_cast<int>(
      std::clamp<int64_t>(std::min(problem.results.k, lists.rows), 1, ExactScan::kLargestRound));
  while (k > ExactScan::kSmallestRound &&
         scorer_bytes + Selection::shared_bytes(k, ExactScan::kThreads, lanes) >
             device.block_shared_bytes) {
    k /= 2;
  }

  // Lists differ in length, so they are dealt out finer than a flat scan, and split as if each were
  // a few times the mean. A part must also be long enough to have discarded most of its rows.
  const int block_budget = device.processors * (lists.flat() ? 2 : 16);
  const double round_rows = 2.0 * ExactScan::kThreads / lanes;
  const double slices = std::ceil(lists.mean_rows() * (lists.flat() ? 1 : 2) / round_rows);
  const double worthwhile = lists.nprobe * lists.mean_rows() / (4.0 * Selection::kept(k));
  const int most_parts = static_cast<int>(
      std::clamp<double>(std::min(lists.nprobe * slices, worthwhile), 1, block_budget));

  ExactScan scan{problem, list, 0, k, 0, block_budget, most_parts, nullptr};
  if (scan.parts(list.count ? 1 : problem.queries) > 1) {
    const int64_t blocks = std::min<int64_t>(block_budget, problem.queries * most_parts);
    scan.partial = context.scratch<Key>(blocks * Selection::kept(k));
  }
  return scan;
}

void merge_parts(CudaContext& context, const ExactScan& scan) {
  if (scan.partial == nullptr) return;
  const int64_t queries = scan.problem.queries;
  const int keys = scan.parts(scan.list.count ? 1 : queries) * Selection::kept(scan.k);
  const int threads =
      power_of_two(std::max(keys / Selection::kPerThread, scan.k / 2), 128, kMostMergeThreads);
  const int64_t blocks = std::min<int64_t>(queries, scan.list.count ? 64 : scan.block_budget);
  launch(context, merge_parts_kernel, {blocks, threads, Selection::shared_bytes(scan.k, threads)},
         scan);
}

}  // namespace torchpq::cuda
