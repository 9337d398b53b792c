#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostMergeThreads = 1024;

// The parts' best keys come first, so the limit is tight from the first round on.
__global__ void __launch_bounds__(kMostMergeThreads)
    merge_parts_kernel(const __grid_constant__ ExactScan scan) {
  const int64_t queries = scan.queries();
  if (queries == 0 || scan.parts(queries) == 1) return;
  const int count = scan.parts(queries) * scan.k;
  for (int64_t i = blockIdx.x; i < queries; i += gridDim.x) {
    if (scan.problem.has_gathered(scan.query(i))) continue;
    const Key* partial = scan.partial + i * count;
    Selection selection(dynamic_shared<char>(), scan.k);
    selection.offer<Selection::kPerThread>(
        count, nullptr, [&](int j, int) { return grade_of(partial[j]); },
        [&](int j) { return row_of(partial[j]); });
    scan.problem.results.write(scan.query(i), scan.begin, scan.end, selection.finish());
  }
}

}  // namespace

ExactScan plan_exact_scan(const Job& job, const RowCosts& costs, QueryList list, int scorer_bytes,
                          int resident_blocks) {
  const Device& device = job.device;
  const Problem& problem = job.problem;
  const Lists& lists = problem.lists;
  narrow_size(std::max(lists.nprobe, lists.count), "the number of lists and of probes");
  const auto fits = [&](int k) {
    return scorer_bytes + ExactScan::shared_bytes(problem, k) <= device.block_shared_bytes &&
           Selection::shared_bytes(k, kMostMergeThreads) <= device.block_shared_bytes;
  };
  int k = static_cast<int>(
      std::clamp<int64_t>(std::min(problem.results.k, lists.rows), 1, ExactScan::kLargestRound));
  while (k > ExactScan::kSmallestRound && !fits(k)) k = ceil_div(k, 2);

  // A part must repay its start, and discard most of its rows. Lists differ in length, so they are
  // dealt out finer than a flat scan, and split as if each were twice the mean.
  constexpr double kPartCycles = 2500;
  // Each part builds its own table, so few rows repay no more than one on each multiprocessor.
  const double rows_cycles = problem.queries * lists.usual_probes() * lists.mean_rows() *
                             costs.exact_row / device.processors;
  const int most_blocks = lists.flat() ? 2 : 2 * resident_blocks;
  const bool is_sparing = 3 * scorer_bytes > device.block_shared_bytes;
  const double blocks = is_sparing ? rows_cycles / (3 * costs.adc_cycles) : most_blocks;
  const int block_budget =
      device.processors * static_cast<int>(std::clamp<double>(blocks, 1, most_blocks));
  const double shortest = std::ceil((kPartCycles + costs.exact_list) / costs.exact_row);
  const double slices =
      lists.flat() ? lists.rows / shortest : std::ceil(2 * lists.mean_rows() / shortest);
  const int64_t probes = lists.usual_probes();
  const double parts = std::min(probes * slices, probes * lists.mean_rows() / (4.0 * k));
  const bool splits =
      probes * (costs.exact_list + lists.mean_rows() * costs.exact_row) > ExactScan::kMergeCycles;
  const int most_parts = splits ? static_cast<int>(std::clamp<double>(parts, 1, block_budget)) : 1;

  ExactScan scan{problem,    list,
                 0,          k,
                 0,          block_budget,
                 most_parts, lists.flat() ? 1 : static_cast<int>(std::min(shortest, 1e9)),
                 nullptr};
  if (problem.results.counts != nullptr) {
    tally("counted");
    zero(job.context, problem.results.counts, problem.queries * sizeof(int64_t));
  } else if (scan.parts(list.count ? 1 : problem.queries) > 1) {
    scan.partial =
        job.context.scratch<Key>(std::min<int64_t>(block_budget, problem.queries * most_parts) * k);
  }
  return scan;
}

void merge_parts(CudaContext& context, const ExactScan& scan) {
  if (scan.partial == nullptr) return;
  constexpr int kBlocksForList = 64;
  const int64_t queries = scan.problem.queries;
  const int keys = scan.parts(scan.list.count ? 1 : queries) * scan.k;
  const int threads =
      power_of_two(std::max(keys / Selection::kPerThread, scan.k), 128, kMostMergeThreads);
  const int64_t blocks =
      std::min<int64_t>(queries, scan.list.count ? kBlocksForList : scan.block_budget);
  launch(context, merge_parts_kernel, {blocks, threads, Selection::shared_bytes(scan.k, threads)},
         scan);
}

}  // namespace torchpq::cuda
