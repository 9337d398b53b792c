#include "kernels/cuda/search/sampling.cuh"
#include "kernels/cuda/search/selection.cuh"
#include "kernels/cuda/search/tiling.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostPerAxis = 1 << 20;   // keeps the bounded scan's counts within 32 bits
constexpr int kMostLightSample = 2048;  // rows of a list
constexpr int kMostBoundedRows = INT32_MAX - (1 << 20);  // decoding looks past the last

// One table serves all candidates of a flat search, and repays its building if they are many.
Rescoring choose_rescoring(const Device& device, const Problem& problem, const RowCosts& costs,
                           double candidates) {
  const Rescoring directly{candidates * costs.rescore_row, false};
  const Rescoring by_table{costs.exact_list + candidates * (costs.exact_row + 4), true};
  const int64_t bytes =
      costs.adc_bytes +
      Selection::shared_bytes(static_cast<int>(problem.results.k), kMostRescoreThreads);
  const bool has_table =
      problem.lists.flat() && costs.adc_bytes > 0 && bytes <= device.block_shared_bytes;
  return has_table && by_table.cycles < directly.cycles ? by_table : directly;
}

// Picks the sample that costs least in scanning and rescoring. Returns that cost.
double choose_sample(const Device& device, const Problem& problem, const RowCosts& costs,
                     const Workload& work, BoundedPlan& plan) {
  const double probed_rows = problem.lists.usual_probes() * work.list_rows;
  // A query is rescored by one block, which cannot keep a whole multiprocessor busy.
  const int64_t queries = std::max<int64_t>(problem.queries, 2 * device.processors);
  double least = INFINITY;
  for (int shift = 0; shift <= 10; ++shift) {
    const Sampling sampling(problem.results.k, shift, probed_rows);
    if (!sampling.possible()) continue;
    const Rescoring rescoring = choose_rescoring(device, problem, costs, sampling.candidates());
    const double cycles =
        1.5 * work.cycles(plan.row_tiles[1], costs, shift) + queries * rescoring.cycles;
    if (cycles >= least) continue;
    least = cycles;
    plan.passes[1].shift = shift;
    plan.sample_rank = sampling.rank();
    plan.slots = sampling.slots();
    plan.capacity = static_cast<int>(
        std::min<double>({sampling.room(), static_cast<double>(problem.lists.rows), kMostPerAxis}));
    plan.rescoring = rescoring;
  }
  return least;
}

}  // namespace

double exact_scan_cycles(const Problem& problem, const RowCosts& costs) {
  const double selection = 1500 + 25.0 * std::min(problem.results.k, problem.lists.rows);
  const Lists& lists = problem.lists;
  const double pair = costs.exact_list + lists.mean_rows() * costs.exact_row;
  return problem.queries * (selection + lists.usual_probes() * pair);
}

std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles) {
  const Lists& lists = problem.lists;
  const int64_t k = problem.results.k;
  if (scan_choice() == ScanChoice::kExact || problem.results.counts != nullptr) return std::nullopt;
  if (scan_choice() == ScanChoice::kBoundedWherePossible && rival_cycles > 0)
    rival_cycles = INFINITY;
  const double launches = launch_cycles(device) * (lists.flat() ? 8 : 10);
  if (rival_cycles < launches || lists.nprobe == 0 || k > lists.rows ||
      lists.rows > kMostBoundedRows ||
      std::max({lists.count, lists.nprobe, costs.steps, k}) > kMostPerAxis ||
      problem.queries > kScratchLimit / 64 ||
      Selection::shared_bytes(static_cast<int>(k), kMostRescoreThreads) >
          device.block_shared_bytes) {
    return std::nullopt;
  }
  const auto row_tiles = fit_row_tiles(device, costs);
  if (!row_tiles) return std::nullopt;
  BoundedPlan plan{static_cast<int>(costs.steps),
                   costs.vector_per_pair,
                   {*row_tiles, *row_tiles},
                   fit_query_tiles(device, costs)};
  const Workload work(lists, problem.queries);
  if (plan.query_tiles.slice_bytes > 0 &&
      work.cycles(plan.query_tiles, costs) >= work.cycles(*row_tiles, costs, 0)) {
    plan.query_tiles = {};
  }
  const bool by_query_tiles = plan.query_tiles.capacity > 0;
  const auto vector_bytes = [&](double probes) {
    return costs.steps * kStepBytes * (costs.vector_per_pair ? probes : 1);
  };
  const double measuring =
      costs.measure_row > 0 ? lists.rows * costs.measure_row + lists.count * costs.exact_list : 0;
  plan.cycles =
      launches + measuring + problem.queries * (300 + vector_bytes(lists.usual_probes()) / 8) +
      (by_query_tiles ? work.cycles(plan.query_tiles, costs) : work.cycles(*row_tiles, costs, 0)) +
      choose_sample(device, problem, costs, work, plan);
  if (plan.cycles >= rival_cycles) return std::nullopt;

  // Half of the scratch limit; the rest is for the codebook, the lists and the exact scan.
  constexpr int kPairBytes = 40, kCandidateBytes = 8;
  const double query_bytes = vector_bytes(lists.nprobe) + lists.nprobe * kPairBytes +
                             plan.capacity * kCandidateBytes + 4 * (plan.slots + 16);
  const auto most_queries = static_cast<int64_t>(kScratchLimit / 2 / query_bytes);
  if (most_queries < std::min<int64_t>(problem.queries, kWarp)) return std::nullopt;
  plan.batch = ceil_div(problem.queries, ceil_div(problem.queries, most_queries));
  const Workload batch(lists, plan.batch);
  if (std::ldexp(work.list_rows, -plan.passes[1].shift) <= kMostLightSample)
    plan.row_tiles[1] = lightened(device, *row_tiles);
  for (const int i : {0, 1}) plan.passes[i] = batch.pass(plan.row_tiles[i], plan.passes[i].shift);
  if (by_query_tiles) plan.passes[0] = batch.pass(plan.query_tiles);
  return plan;
}

}  // namespace torchpq::cuda
