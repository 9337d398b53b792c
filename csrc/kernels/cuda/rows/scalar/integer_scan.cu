#include "kernels/cuda/rows/scalar/integer_scan.cuh"
#include "kernels/cuda/search/tiling.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostK = 2048, kMostLists = 1 << 20, kMostRows = INT32_MAX - (1 << 20);

// While one block loads its tile, the others of its multiprocessor multiply. Wide rows leave room
// for few, and then for a larger tile only if many queries repay it.
bool fit_tiles(const Device& device, const Workload& work, IntegerPlan& plan) {
  const auto fitting = [&](int rows) {
    return (device.block_shared_bytes + kStaticSharedBytes) /
           (bounding_shared_bytes(plan.steps, rows) + kStaticSharedBytes);
  };
  const int wanted = work.list_pairs > 2 * kOperandVectors ? 1 : 2;
  plan.tile_rows = fitting(2 * kStripRows) >= wanted ? 2 * kStripRows : kStripRows;
  const int blocks = static_cast<int>(
      std::min<int64_t>(fitting(plan.tile_rows), kMostIntegerThreads / kWarpgroup));
  if (blocks == 0) return false;
  plan.grid = {blocks * device.processors, kMostIntegerThreads / kWarpgroup / blocks * kWarpgroup,
               bounding_shared_bytes(plan.steps, plan.tile_rows)};
  return true;
}

// Enough items for the blocks to finish together, each with enough pairs to repay its rows.
Pass cut_into_items(const Workload& work, const IntegerPlan& plan) {
  const double tiles = work.lists * std::ceil(work.list_rows / plan.tile_rows) / plan.grid.blocks;
  const int item_tiles = static_cast<int>(std::clamp(tiles / 16, 1.0, 4.0));
  const int granule = plan.grid.threads / kWarpgroup * kOperandVectors;
  const double pairs = std::clamp<double>(work.list_pairs * tiles / 2, granule, 1024);
  return {0, item_tiles * plan.tile_rows, round_up(static_cast<int>(pairs), granule), kStripRows,
          granule};
}

double cycles_of(const Job& job, const Workload& work, const IntegerPlan& plan, CodeFormat format,
                 const RowCosts& costs, double groups) {
  const double row_bytes = plan.steps * kStepBytes, rows = work.list_rows + kStripRows / 2;
  const double loading = (4 + format.bytes() / 12.0) * std::ceil(work.list_pairs / 1024);
  const double multiplying = (work.list_pairs + kOperandVectors / 2) *
                             (0.08 + row_bytes / 4096 + row_bytes / plan.tile_rows / 40);
  const double settling = 4000 + groups / 2 + plan.first_groups * kGroupRows * costs.exact_row;
  const Problem& problem = job.problem;
  return launch_cycles(job.device) * (problem.lists.flat() ? 5 : 7) +
         work.lists * rows * std::max(loading, multiplying) +
         std::max<int64_t>(problem.queries, job.device.processors) * settling;
}

}  // namespace

std::optional<IntegerPlan> plan_integer_scan(const Job& job, CodeFormat format,
                                             const RowCosts& costs, double rival_cycles) {
  const Problem& problem = job.problem;
  const Lists& lists = problem.lists;
  const bool is_forced = scan_choice() == ScanChoice::kIntegerWherePossible;
  if (!(is_forced || scan_choice() == ScanChoice::kFastest) || lists.nprobe == 0 ||
      lists.rows == 0 || lists.rows > kMostRows || lists.count > kMostLists ||
      problem.results.k > kMostK || problem.results.counts != nullptr ||
      problem.queries > kScratchLimit / 64 || !(lists.flat() || lists.probe_scores != nullptr)) {
    return std::nullopt;
  }
  const int k = static_cast<int>(problem.results.k);
  IntegerPlan plan{.steps = static_cast<int>(ceil_div<int64_t>(format.m, kStepBytes)),
                   .first_groups = k + k / 8 + 5,
                   .later_groups = 2 * k + 256};
  const bool has_conditions = problem.conditions.count > 0;
  // Each step reads all bounds again. Where few rows may pass, steps are long.
  const bool may_be_sparse = lists.flat() || lists.is_widened();
  plan.step_groups = plan.first_groups + (!has_conditions ? 0 : may_be_sparse ? 400 : 48);
  plan.steps_on = has_conditions ? 16 : 0;
  const Workload work(lists, problem.queries);
  if (lists.count * Offset::chunks(plan.steps) * 16 > kScratchLimit / 16 ||
      !fit_tiles(job.device, work, plan) ||
      settling_shared_bytes(plan, k, kMostRescoreThreads) > job.device.block_shared_bytes) {
    return std::nullopt;
  }

  // Only the device knows how long the probed lists are. A query that finds the pool used up is
  // left to the exact scan, so there is room for several times the mean.
  const int64_t pool =
      kScratchLimit / 4 * (lists.is_widened() || has_conditions ? 2 : 3) / sizeof(Grade);
  const double padding = lists.nprobe * (kStripRows / kGroupRows);
  const double usual = lists.usual_probes() * (lists.mean_rows() + kStripRows) / kGroupRows,
               most = lists.rows / kGroupRows + padding;
  const double mean = !lists.is_widened() ? usual : padding + usual * (has_conditions ? 4 : 1);
  const double query_bytes =
      plan.steps * kStepBytes + (lists.nprobe + 1) * (sizeof(IntegerPair) + 8);
  const auto most_queries = static_cast<int64_t>(
      std::min(pool / std::min(2 * mean, most), kScratchLimit / 16 / query_bytes));
  if (most_queries == 0) return std::nullopt;
  plan.batch = ceil_div(problem.queries, ceil_div(problem.queries, most_queries));
  const double roomy = std::clamp<double>(4 * mean * plan.batch, pool / 16, pool);
  plan.bounds = static_cast<int64_t>(std::min(most * plan.batch, roomy));
  plan.pass = cut_into_items(Workload(lists, plan.batch), plan);
  const int64_t items = (lists.rows / plan.pass.item_rows + lists.count) *
                        ceil_div<int64_t>(plan.batch, plan.pass.item_pairs);
  plan.items = lists.flat() ? 0 : std::min<int64_t>(items, kScratchLimit / 64 / sizeof(Item));
  plan.cycles = is_forced ? 0 : cycles_of(job, work, plan, format, costs, usual);
  return plan.cycles < rival_cycles ? std::optional(plan) : std::nullopt;
}

QueryList integer_scan(const Job& job, const IntegerPlan& plan, const FloatQueries& queries,
                       const ScalarCodes& stored) {
  const auto& [context, device, problem] = job;
  const int64_t nprobe = problem.lists.nprobe;
  IntegerBatch batch{problem, 0, queries, plan, {{plan.pass, plan.pass}}};
  char* zeroed_end = nullptr;
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(batch.unsettled.count, 1);
    arena.take(batch.items_taken, 1);
    arena.take(batch.bounds_taken, 1);
    arena.take(batch.rescored, 1);
    zeroed_end = batch.grouping.lay_out(arena, job.problem.lists, plan.batch);
    arena.take(batch.vectors, plan.batch * plan.steps * kStepWords);
    arena.take(batch.pairs, plan.batch * nprobe);
    arena.take(batch.first_bounds, plan.batch * (nprobe + 1));
    arena.take(batch.offsets, job.problem.lists.count * Offset::chunks(plan.steps));
    arena.take(batch.items, plan.items);
    arena.take(batch.bounds, plan.bounds);
    arena.take(batch.unsettled.queries, job.problem.queries);
  });
  tally("integer");
  if (queries.metric == Metric::kL2 && !problem.lists.flat() && queries.centroids != nullptr &&
      affords(plan.cycles, 2 * launch_cycles(device))) {
    batch.zones = find_zones(context, queries.centroids, problem.lists.count, queries.dim);
  }
  for (; batch.first_query < problem.queries; batch.first_query += plan.batch) {
    batch.problem = problem.batch(batch.first_query, plan.batch);
    char* begin = batch.first_query == 0 ? reinterpret_cast<char*>(batch.unsettled.count)
                                         : reinterpret_cast<char*>(batch.items_taken);
    zero(context, begin, zeroed_end - begin);
    group_pairs(context, batch.problem, batch.grouping);
    round_queries(context, batch);
    bound_groups(context, batch, stored);
    settle_groups(job, batch, stored);
    if (is_counting) tally("rescored", fetched(context, batch.rescored, 1)[0]);
    tally("later_batches", batch.first_query > 0);
  }
  return batch.unsettled;
}

}  // namespace torchpq::cuda
