#include "kernels/cpu/filter/pool.h"

namespace torchpq::TORCHPQ_SET {
namespace {

Search without_centroids(Search args) {
  args.lists.centroids = nullptr;
  return args;
}

// Each tile costs each query a fixed amount, but a small one stays in the cache while it is
// rounded.
int64_t tiles_for(int64_t rows, int64_t queries) {
  return ceil_div(rows, std::min(128 + 16 * queries, kTileRows));
}

}  // namespace

Pool::Pool(const Search& args, const Vectors& vectors, const ListedScan& listed,
           const ListOrder& order, Range batch, std::span<const int64_t> needs, Leaders& leaders)
    : listed_(listed),
      needs_(needs),
      leaders_(leaders),
      by_list_(args, listed.memory().dim, listed.memory().dim),
      flat_(without_centroids(args), by_list_.dim, by_list_.dim),
      lists_{by_list_,
             vectors,
             listed.memory(),
             order,
             batch.begin,
             ListFinder(args.lists),
             std::vector<Key>(batch.size())} {}

// As if the rows were spread evenly over the lists.
double Pool::cycles_by_list(const Passing& passing, std::span<const uint32_t> queries) const {
  if (is_preferred("pooled")) return kForever;
  double rows = 0;
  for (const uint32_t query : queries) {
    rows += static_cast<double>(std::min(needs_[query], passing.total));
  }
  const auto all = static_cast<double>(passing.total);
  return listed_.cycles_by_list(all, rows, rows / all * static_cast<double>(passing.parts.size()));
}

// Either way ranks the lists, so that is left out.
bool Pool::repays(const Workspace& workspace, const Passing& passing,
                  std::span<const uint32_t> queries) const {
  if (passing.total == 0) return false;
  constexpr int64_t kScoredPerResult = 3;
  const int64_t count = std::ssize(queries);
  const int64_t tiles = tiles_for(passing.total, count);
  const int64_t scored = count * std::min(kScoredPerResult * leaders_.k(), passing.total);
  const double cycles = static_cast<double>(tiles) *
                            workspace.method.cycles().of(ceil_div(passing.total, tiles), count) +

                        static_cast<double>(scored) * workspace.vectors.cycles_per_row();
  return cycles < cycles_by_list(passing, queries);
}

bool Pool::run(const CpuContext& context, Workspace& workspace, const Passing& passing,
               std::span<const uint32_t> queries) {
  const int64_t count = std::ssize(queries);
  const int64_t groups = ceil_div(count, ListOrder::kMostQueries);
  for_each_item(context, groups, std::ssize(passing.parts) * flat_.dim, [&](int64_t index) {
    const Range group = Range{0, count}.part(index, groups);
    lists_.order.find_last_keys(queries.subspan(group.begin, group.size()), needs_, passing,
                                lists_.last_keys);
  });

  const int64_t tiles = tiles_for(passing.total, count);
  const int64_t threads = threads_for(context, workspace.method.cycles().of(passing.total, count));
  const int64_t teams = std::min(ceil_div(threads, tiles), count);
  const double most_scored = cycles_by_list(passing, queries) / workspace.vectors.cycles_per_row();
  std::atomic<int64_t> scored = 0;
  std::atomic<bool> gave_up = false;
  run_workers(context, threads, tiles * teams, [&](Queue& queue) {
    std::optional<Workspace> fresh;
    Workspace& own = threads == 1 ? workspace : fresh.emplace(*this);
    if (!own.scanner) own.scanner = own.method.scanner();
    Scan scan{};
    scan.first_query = lists_.first_query;
    while (queue.take(scan.turn)) {
      if (static_cast<double>(scored) > most_scored) {
        gave_up = true;
        return;
      }
      const Range rows = Range{0, passing.total}.part(scan.turn / teams, tiles);
      const Range team = Range{0, count}.part(scan.turn % teams, teams);
      scan.listed = std::span(passing.rows).subspan(rows.begin, rows.size());
      scan.queries = queries.subspan(team.begin, team.size());
      own.scanner->run(scan, leaders_);
      scored += own.vectors.take_scored();
    }
  });
  tally(gave_up ? "left_pool" : "pooled", count);
  if (!gave_up) return true;
  for (const uint32_t query : queries) leaders_.reset(query);
  return false;
}

}  // namespace torchpq::TORCHPQ_SET
