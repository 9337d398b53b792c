#include <cmath>

#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/search/scan_choice.h"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostSampleRank = kMostSlots / 2;
constexpr int kMostPerAxis = 1 << 20;  // keeps the bounded scan's counts within 32 bits

constexpr int kMostBoundedRows = INT32_MAX - (1 << 20);  // decoding looks past the last

// The threshold is too tight if `rank` of the best k - 1 rows land in the sample. That only costs
// an exact scan, so take the smallest rank for which the binomial tail is negligible.
int sample_rank_for(int64_t k, int shift) {
  constexpr double kNegligible = 2e-6;
  if (shift == 0) return static_cast<int>(k);
  const double share = std::ldexp(1.0, -shift), others = static_cast<double>(k - 1);
  if (others * share > kMostSampleRank) return kMostSampleRank + 1;
  double exactly = std::pow(1 - share, others), tail = 1;
  int rank = 0;
  for (; rank < k && tail > kNegligible; ++rank) {
    tail -= exactly;
    exactly *= (others - rank) / (rank + 1) * share / (1 - share);
  }
  return rank;
}

// The rank among all sampled rows of the rank-th best slot, as neighbouring rows share a slot.
double effective_rank(int rank, double sampled_rows) {
  const double slots = std::min<double>(kMostSlots, sampled_rows / 8);
  return rank < 0.9 * slots ? -slots * std::log1p(-rank / slots) : sampled_rows;
}

// Each tile of rows reads all of its queries from the L2 cache, so tiles are as large as fits.
// Where two blocks fit a multiprocessor, one decodes while the other multiplies.
bool fit_tile(const Device& device, BoundedPlan& plan) {
  const int64_t row_bytes = int64_t{plan.steps} * kStepBytes + 16 * kTermChunks;
  for (const int rows : {256, 192, 128, 64, 32, 16}) {
    if (rows * row_bytes > device.block_shared_bytes) continue;
    plan.tile_rows = rows;
    plan.shared_bytes = static_cast<int>(rows * row_bytes);
    const bool paired = 2 * plan.shared_bytes + kStaticSharedBytes <= device.block_shared_bytes;
    plan.threads = kWarpgroup * (paired ? 1 : 2);
    plan.blocks = device.processors * (paired ? 2 : 1);
    return true;
  }
  return false;
}

// A batch of queries, as if probes fell evenly on equal lists.
struct Workload {
  double lists;  // that are probed
  double list_pairs;
  double list_rows;

  Workload(const Lists& all, int64_t queries) : list_rows(all.mean_rows()) {
    const auto nprobe = static_cast<double>(std::min(all.nprobe, all.count));
    lists = all.count * (1 - std::pow(1 - nprobe / all.count, queries));
    list_pairs = queries * nprobe / lists;
  }

  double cycles(const BoundedPlan& plan, const RowCosts& costs, int shift) const {
    constexpr double kItemCycles = 2500, kTileCycles = 300, kBytesPerCycle = 24;
    const double rows = std::ldexp(list_rows, -shift), tiles = std::ceil(rows / plan.tile_rows);
    const double pairs = std::ceil(list_pairs / kTileQueries) * kTileQueries;
    const double multiplying =
        pairs * (rows * (plan.steps + 1) / 56 + tiles * kTileCycles / kTileQueries);
    const double reading = list_pairs * tiles * plan.steps * kStepBytes / kBytesPerCycle;
    return lists * (kItemCycles + rows * costs.decode_row + std::max(multiplying, reading));
  }

  // Enough items for the blocks to finish together, and more where lists differ in length, but each
  // with enough pairs to repay decoding.
  Pass pass(const BoundedPlan& plan, int shift) const {
    const double tiles = std::ceil(std::ldexp(list_rows, -shift) / plan.tile_rows);
    const double share = lists * tiles * list_pairs / ((lists > 1 ? 24 : 6) * plan.blocks);
    const int pairs =
        round_up(static_cast<int>(std::clamp<double>(share, 512, 4096)), 2 * kTileQueries);
    const double item_tiles =
        std::clamp(share / std::min<double>(pairs, 2 * list_pairs), 1.0, 16.0);
    return {shift, static_cast<int>(item_tiles) * plan.tile_rows, pairs};
  }
};

// Picks the sample that costs least in scanning and rescoring. Returns that cost.
double choose_sample(const Problem& problem, const RowCosts& costs, const Workload& work,
                     BoundedPlan& plan) {
  const double probed_rows = std::min(problem.lists.nprobe, problem.lists.count) * work.list_rows;
  double least = INFINITY;
  for (int shift = 0; shift <= 10; ++shift) {
    const int rank = sample_rank_for(problem.results.k, shift);
    if (rank > kMostSampleRank) continue;
    const double stride = std::ldexp(1.0, shift),
                 expected = stride * effective_rank(rank, probed_rows / stride);
    const double cycles =
        1.5 * work.cycles(plan, costs, shift) + problem.queries * expected * costs.rescore_row;
    if (cycles >= least) continue;
    least = cycles;
    plan.passes[1].shift = shift;
    plan.sample_rank = rank;
    plan.slots = power_of_two(8 * rank, kWarp, kMostSlots);
    plan.rescore_cycles = expected * costs.rescore_row;
    // Six deviations above the mean, and twice that for ties and near ties.
    const double room = 2 * (expected + stride * (6 * std::sqrt(rank) + 8)) + 256;
    plan.capacity = static_cast<int>(
        std::min<double>({room, static_cast<double>(problem.lists.rows), kMostPerAxis}));
  }
  return least;
}

}  // namespace

double exact_scan_cycles(const Problem& problem, const RowCosts& costs) {
  const double selection = 1500 + 25.0 * std::min(problem.results.k, problem.lists.rows);
  const Lists& lists = problem.lists;
  const double pair = costs.exact_list + lists.mean_rows() * costs.exact_row;
  return problem.queries * (selection + std::min(lists.nprobe, lists.count) * pair);
}

std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles) {
  const Lists& lists = problem.lists;
  const int64_t k = problem.results.k;
  if (scan_choice() == ScanChoice::kExact) return std::nullopt;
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
  BoundedPlan plan{static_cast<int>(costs.steps), costs.vector_per_pair};
  if (!fit_tile(device, plan)) return std::nullopt;

  const Workload work(lists, problem.queries);
  const double vector_bytes = costs.steps * kStepBytes * (costs.vector_per_pair ? lists.nprobe : 1);
  const double cycles = launches + problem.queries * (300 + vector_bytes / 8) +
                        work.cycles(plan, costs, 0) + choose_sample(problem, costs, work, plan);
  if (cycles >= rival_cycles) return std::nullopt;

  // Half of the scratch limit; the rest is for the codebook, the lists and the exact scan.
  constexpr int kPairBytes = 40, kCandidateBytes = 8;
  const double query_bytes = vector_bytes + lists.nprobe * kPairBytes +
                             plan.capacity * kCandidateBytes + 4 * (plan.slots + 16);
  const auto most_queries = static_cast<int64_t>(kScratchLimit / 2 / query_bytes);
  if (most_queries < std::min<int64_t>(problem.queries, kWarp)) return std::nullopt;
  plan.batch = ceil_div(problem.queries, ceil_div(problem.queries, most_queries));
  for (Pass& pass : plan.passes) pass = Workload(lists, plan.batch).pass(plan, pass.shift);
  return plan;
}

}  // namespace torchpq::cuda
