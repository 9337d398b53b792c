#include "kernels/cpu/search/batches.h"

#include "kernels/cpu/filter/router.h"

namespace torchpq::TORCHPQ_SET {
namespace {

struct Choice {
  int64_t method = 0;
  double cycles = kForever;
};

// For `scans` scans of so many rows and queries each.
Choice fastest(std::span<Method* const> methods, int64_t scans, int64_t rows, int64_t queries) {
  Choice best;
  for (int64_t method = 0; method < std::ssize(methods); ++method) {
    const Cycles own = methods[method]->cycles();
    const double cycles = own.once + static_cast<double>(scans) * own.of(rows, queries);
    if (cycles < best.cycles) best = {method, cycles};
  }
  return best;
}

// What it costs to have the leaders of all queries pass from core to core: a lock for each tile
// that brings a query any, then the keys themselves. Each thread also starts on every query
// afresh, and waits for the others.
double sharing_cycles(int64_t rows, int64_t queries, int64_t k, int64_t threads) {
  const int64_t offers = std::min(ceil_div(rows, kTileRows), 3 * k);
  return static_cast<double>((500 * offers + 30 * k) * queries) +
         static_cast<double>(3 * threads) * kCyclesPerThread;
}

}  // namespace

// Workers that keep to their own queries share nothing, but each repeats the work for every row.
Batches plan_batches(const CpuContext& context, const Search& args, int64_t rows, int64_t k,
                     std::span<Method* const> methods) {
  constexpr int64_t kMaxBatch = 1 << 16;
  const int64_t queries = args.count;
  const int64_t bytes =
      Leaders::bytes_per_query(k) + OwnTests::bytes_per_query(args.filter) +
      (Router::is_needed(args) ? Router::bytes_per_query(args) : 8 * args.lists.nprobe);
  const int64_t room = kScratchLimit / 4 / bytes;
  const Batches joint{ceil_div(queries, std::clamp<int64_t>(room, 1, kMaxBatch)), 1, 0};
  if (!args.lists.flat() || Router::may_post(args)) return joint;

  const double scanning = fastest(methods, 1, rows, queries).cycles;
  const double selecting = 100 * static_cast<double>(queries * k);
  const int64_t threads = threads_for(context, scanning + selecting);
  const int64_t workers = std::min({threads, queries, room});
  if (workers <= 1) return joint;

  const int64_t each = ceil_div(queries, workers);
  const Choice apart = fastest(methods, threads, rows, each);
  // Threads that outnumber the tiles divide the queries in a joint search too.
  const int64_t groups = ceil_div(threads, ceil_div(std::max<int64_t>(rows, 1), kTileRows));
  const Choice together = fastest(methods, groups, rows, ceil_div(queries, groups));
  if (apart.cycles > together.cycles + sharing_cycles(rows, queries, k, threads)) return joint;

  // More batches even out the workers, as long as what each repeats stays small.
  const Cycles method = methods[apart.method]->cycles();
  const double affordable = method.of(rows, each) / (16 * method.of(rows, 0) + kCyclesPerThread);
  const int64_t rounds =
      std::max(static_cast<int64_t>(std::min<double>(affordable, kSharesPerThread)),
               ceil_div(each, std::min(room / workers, kMaxBatch)));
  return {std::min(queries, workers * rounds), workers, apart.method};
}

}  // namespace torchpq::TORCHPQ_SET
