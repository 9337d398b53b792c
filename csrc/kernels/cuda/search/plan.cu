#include <cmath>

#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/search/scan_choice.h"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostSampleRank = kMostSlots / 2;
constexpr int kRowsPerSlotEntry = 8;

constexpr double kItemCycles = 1500;
constexpr double kMultiplyCycles = 0.8;  // one query against one step of a tile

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

// Two small blocks on a multiprocessor hide each other's loading of queries; else one large one.
bool fit_shared_memory(const Device& device, const RowCosts& costs, BoundedPlan& plan) {
  constexpr int kSecondBlockOverhead = 7 << 10;
  const int64_t half = (device.block_shared_bytes - kSecondBlockOverhead) / 2;
  const int64_t pitch = query_pitch(plan.steps);
  const auto fits = [&](int threads, int queries, bool table) {
    const int64_t bytes =
        threads / kWarp * kHitQueueBytes + queries * pitch + (table ? costs.table_bytes : 0);
    const bool paired = threads < kMostScanThreads;
    if (bytes > (paired ? half : device.block_shared_bytes)) return false;
    plan.threads = threads;
    plan.blocks = device.processors * (paired ? 2 : 1);
    plan.tile_queries = queries;
    plan.table_in_shared = table;
    plan.shared_bytes = static_cast<int>(bytes);
    return true;
  };
  for (const bool table : {true, false}) {
    if (fits(kMostScanThreads / 2, kMostTileQueries, table)) return true;
    const int fewest = table && costs.table_bytes > 0 ? 2 * kQueryGranule : kQueryGranule;
    for (int queries = kMostTileQueries; queries >= fewest; queries -= kQueryGranule) {
      if (fits(kMostScanThreads, queries, table)) return true;
    }
  }
  return false;
}

// The rank among all sampled rows of the rank-th best slot, when several rows share a slot.
double effective_rank(int rank, double sampled_rows) {
  const double slots = std::min<double>(kMostSlots, sampled_rows / kRowsPerSlotEntry);
  return rank < 0.9 * slots ? -slots * std::log1p(-rank / slots) : sampled_rows;
}

}  // namespace

double exact_scan_cycles(const Problem& problem, const RowCosts& costs) {
  constexpr double kSelectionCycles = 500;
  const Lists& lists = problem.lists;
  const double pair = costs.exact_list + lists.mean_rows() * costs.exact_row;
  return problem.queries * (kSelectionCycles + std::min(lists.nprobe, lists.count) * pair);
}

std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles) {
  const Lists& lists = problem.lists;
  const int64_t k = problem.results.k;
  if (scan_choice() != ScanChoice::kFastest)
    rival_cycles = scan_choice() == ScanChoice::kExact ? 0 : INFINITY;
  const double launches = launch_cycles(device) * (lists.flat() ? 8 : 10);
  constexpr int64_t kMostPerAxis = 1 << 22;  // keeps all counts below within 32 bits
  if (rival_cycles < launches || lists.nprobe == 0 || lists.rows > INT32_MAX || k > lists.rows ||
      std::max({lists.count, lists.nprobe, costs.steps, k}) > kMostPerAxis ||
      problem.queries > kScratchLimit / 64 || costs.table_bytes > kScratchLimit / 4 ||
      Selection::shared_bytes(static_cast<int>(k), 1024) > device.block_shared_bytes) {
    return std::nullopt;
  }
  BoundedPlan plan{};
  plan.steps = static_cast<int>(costs.steps);
  plan.vector_per_pair = costs.vector_per_pair;
  if (!fit_shared_memory(device, costs, plan)) return std::nullopt;

  const double queries = static_cast<double>(problem.queries);
  const double nprobe = static_cast<double>(std::min(lists.nprobe, lists.count));
  const double probed_rows = nprobe * lists.mean_rows();
  const double probed_lists = lists.count * (1 - std::pow(1 - nprobe / lists.count, queries));
  const double list_queries = queries * nprobe / probed_lists;
  const double list_tiles = std::ceil(list_queries / plan.tile_queries);
  const double query_tiles = probed_lists * list_tiles;
  const double decode = costs.decode_step * (plan.table_in_shared ? 1 : 2.5);
  const double multiply = kMultiplyCycles * std::ceil(list_queries / kQueryGranule) * kQueryGranule;
  const double scan = probed_lists * lists.mean_rows() / kTileRows * (plan.steps + 1) *
                      (list_tiles * decode + multiply);
  const double vector_bytes = costs.steps * kStepBytes * (costs.vector_per_pair ? lists.nprobe : 1);
  const double fixed =
      launches + scan + 2 * query_tiles * kItemCycles + queries * (300 + vector_bytes / 5);

  double best = rival_cycles, candidates = 0;
  for (int shift = 0; shift <= 10; ++shift) {
    const int rank = sample_rank_for(k, shift);
    if (rank > kMostSampleRank) continue;
    const double stride = std::ldexp(1.0, shift);
    const double expected = stride * effective_rank(rank, probed_rows / stride);
    const double cycles = fixed + scan / stride + queries * expected * costs.rescore_row;
    if (cycles >= best) continue;
    best = cycles;
    plan.sample_shift = shift;
    plan.sample_rank = rank;
    plan.expected_candidates = static_cast<int>(std::min<double>(expected, kMostPerAxis));
    // Six deviations above the mean, and twice that for ties and near ties.
    candidates = 2 * (expected + stride * (6 * std::sqrt(rank) + 12)) + 256;
  }
  if (candidates == 0) return std::nullopt;
  plan.capacity = static_cast<int>(
      std::min<double>({candidates, static_cast<double>(lists.rows), kMostPerAxis}));
  plan.slots = power_of_two(8 * plan.sample_rank, kWarp, kMostSlots);

  // Half of the scratch limit; the rest is for the table, the lists and the exact scan.
  constexpr int kPairBytes = 24, kCandidateBytes = 8;
  const double query_bytes = vector_bytes + lists.nprobe * kPairBytes +
                             plan.capacity * kCandidateBytes + 4 * plan.slots + 16;
  const auto most_queries = static_cast<int64_t>(kScratchLimit / 2 / query_bytes);
  if (most_queries < std::min<int64_t>(problem.queries, kQueryGranule)) return std::nullopt;
  plan.batch = ceil_div(problem.queries, ceil_div(problem.queries, most_queries));

  // Enough items for the blocks to finish together, but each long enough to repay its queries.
  const int block_rows = plan.threads / kWarp * kTileRows;
  const double even_share =
      query_tiles * plan.batch / queries * lists.mean_rows() / (6.0 * plan.blocks);
  plan.chunk_rows =
      round_up(static_cast<int>(std::clamp<double>(even_share, 4 * block_rows, 8192)), block_rows);
  return plan;
}

}  // namespace torchpq::cuda
