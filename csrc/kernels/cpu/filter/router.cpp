#include "kernels/cpu/filter/router.h"

#include <numeric>

#include "kernels/cpu/rows/points.h"

namespace torchpq::TORCHPQ_SET {
namespace {

bool widens(const Search& args) { return args.filter.centroids != nullptr; }
bool may_skip_lists(const Search& args) {
  return widens(args) && args.lists.nprobe < args.lists.count;
}

}  // namespace

bool Router::is_needed(const Search& args) {
  const auto is_own = [&](const Condition& condition) { return !is_for_all(condition, args); };
  return widens(args) || (args.lists.flat() && std::ranges::any_of(args.filter.conditions, is_own));
}

bool Router::may_post(const Search& args) {
  return std::ranges::any_of(args.filter.conditions, [&](const Condition& condition) {
    return !is_for_all(condition, args) && Postings::can_serve(condition, args.lists.rows);
  });
}

int64_t Router::bytes_per_query(const Search& args) {
  constexpr int64_t kBytesPerList = 32;  // here and in a Plan
  int64_t posted = 0;
  for (const Condition& condition : args.filter.conditions) {
    if (!condition.is_shared) posted = std::max(posted, Postings::bytes_per_query(condition));
  }
  return kBytesPerList * args.lists.count + posted;
}

Router::Router(const CpuContext& context, const Search& args, const Vectors* vectors,
               const SharedRows& shared, const ListedScan& listed, Range batch, Leaders& leaders)
    : context_(context),
      args_(args),
      vectors_(vectors),
      dim_(listed.memory().dim),
      batch_(batch),
      leaders_(leaders),
      census_{args.lists, shared, *leaders.tests(), listed, may_skip_lists(args)},
      order_(args, dim_, batch.begin),
      is_posted_(batch.size()),
      needs_(batch.size(), INT64_MAX),
      to_scan_(batch.size()) {
  Queries queries(batch.size());
  std::iota(queries.begin(), queries.end(), 0);
  if (may_skip_lists(args)) {
    if (Postings::are_cheap_for(args.lists, batch.size())) post_if_cheaper_than(kForever);
    queries = walk_best_lists(std::move(queries));
  }
  if (!queries.empty()) search_all_lists(queries);

  for (const auto& lists : to_scan_) nprobe_ = std::max(nprobe_, std::ssize(lists));
  probes_ = {Buffer<int64_t>(batch.size() * nprobe_), Buffer<float>(batch.size() * nprobe_)};
  for_each_item(context, batch.size(), 2 * nprobe_, [&](int64_t query) {
    int64_t* lists = &probes_.lists[query * nprobe_];
    std::fill(std::ranges::transform(to_scan_[query], lists, &Probe::list).out, lists + nprobe_,
              -1);
    std::ranges::transform(to_scan_[query], &probes_.scores[query * nprobe_], &Probe::score);
  });
}

Lists Router::lists() const {
  Lists lists = args_.lists;
  lists.nprobe = nprobe_;
  lists.probes = probes_.lists.data();
  lists.probe_scores = probes_.scores.data();
  return lists;
}

// (queries, width), as a search without a filter would choose them.
Router::Ranking Router::best_lists(const Queries& queries, int64_t width) const {
  const int64_t count = std::ssize(queries);
  const float* vectors = order_.vector_of(0);
  const Buffer<float> gathered(count < batch_.size() ? count * dim_ : 0);
  if (count < batch_.size()) {
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(order_.vector_of(queries[i]), dim_, &gathered[i * dim_]);
    vectors = gathered.data();
  }
  Ranking best{Buffer<int64_t>(count * width), Buffer<float>(count * width)};
  const TopK top{width, best.scores.data(), best.lists.data()};
  search_strided(context_, {vectors, count, order_.metric(), {args_.lists.count}, top},
                 {{args_.filter.centroids, Dtype::kFloat32}, dim_}, dim_);
  return best;
}

// Ranks ever more lists for the queries that have not found enough rows. Returns those that are on
// course for so many lists that it is quicker to count in all of them first.
Router::Queries Router::walk_best_lists(Queries queries) {
  const int64_t lists = args_.lists.count;
  Queries far;
  bool is_first_round = true;
  for (int64_t width = std::min(lists, args_.lists.nprobe * 3 / 2 + 4); !queries.empty();) {
    const Ranking best = best_lists(queries, width);
    if (std::exchange(is_first_round, false)) {
      for (const uint32_t query : queries) set_need(query, &best.lists[query * width]);
      take_posted(queries);
    }
    std::vector<int64_t> wanted(queries.size());
    const int64_t cycles = width * (100 + args_.lists.rows / lists);
    for_each_range(context_, std::ssize(queries), cycles, [&](Range own) {
      Workspace workspace{{}, std::vector<Passing>(1)};
      for (int64_t i = own.begin; i < own.end; ++i) {
        wanted[i] = walk(queries[i], std::span(&best.lists[i * width], width),
                         &best.scores[i * width], workspace);
      }
    });
    Queries again;
    int64_t visits = 0;
    for (size_t i = 0; i < queries.size(); ++i) {
      if (wanted[i] == 0) continue;
      visits += std::min(wanted[i], lists);
      const bool is_near = wanted[i] <= lists / 3;
      (is_near ? again : far).push_back(queries[i]);
      if (is_near) width = std::max(width, wanted[i]);
    }
    // With so many visits to come, about all rows would be tested anyway.
    if (visits >= lists && !again.empty()) {
      Queries all = far;
      all.insert(all.end(), again.begin(), again.end());
      if (pool_shared_rows(all)) return {};
    }
    tally("ranked_again", std::ssize(again));
    queries = std::move(again);
  }
  return far;
}

void Router::set_need(uint32_t query, const int64_t* best) {
  int64_t held = 0;
  for (const int64_t list : std::span(best, args_.lists.nprobe)) {
    if (list >= 0) held += rows_of(args_.lists, list).size();
  }
  const int64_t k = std::min(args_.top.k, kMaxSearchRows);
  needs_[query] = std::max(held, k + census_.own.excluded_ids(query));
}

// Returns 0 if the query has all its lists now, or else how many to rank for it next.
int64_t Router::walk(uint32_t query, std::span<const int64_t> best, const float* scores,
                     Workspace& workspace) {
  if (is_posted_[query] != 0) return 0;
  const int64_t need = needs_[query];
  Passing& passing = workspace.passing[0];
  passing.clear();
  for (size_t rank = 0; rank < best.size(); ++rank) {
    const int64_t list = best[rank];
    if (list < 0) return INT64_MAX;  // The others score NaN.
    census_.add(list, {&query, 1}, {&passing, 1});
    if (!passing.parts.empty() && passing.parts.back().list == list)
      passing.parts.back().score = scores[rank];
    if (passing.total < need) continue;
    take(query, passing, workspace);
    return 0;
  }
  // Half as many again as the rate so far suggests, but that rate may be far too low.
  const double shortfall = static_cast<double>(need) / static_cast<double>(passing.total + 1);
  return static_cast<int64_t>(std::clamp(1.5 * shortfall, 2.0, 12.0) *
                              static_cast<double>(best.size()));
}

// Than a census for so many queries.
void Router::post_if_cheaper_than(double queries) {
  const RowTest* dearest = nullptr;
  for (const RowTest& test : census_.own.conditions()) {
    if (Postings::can_serve(test.condition(), args_.lists.rows)) dearest = &test;
  }
  if (dearest == nullptr || postings_) return;
  if (queries * dearest->cycles_per_row() > Postings::kCyclesPerRow) {
    postings_.emplace(context_, census_, dearest->condition(), batch_.size());
  }
}

void Router::search_all_lists(const Queries& queries) {
  const int64_t count = std::ssize(queries);
  if (pool_shared_rows(queries)) return;
  post_if_cheaper_than(static_cast<double>(count));
  take_posted(queries);
  census_.shared.count(context_);  // so that all threads test the rows, however few the queries
  const int64_t group =
      std::min<int64_t>(ceil_div<int64_t>(count, context_.threads()), Census::kMostQueries);
  const int64_t cycles = group * (100 * args_.lists.count + args_.lists.rows);
  for_each_range(context_, ceil_div(count, group), cycles, [&](Range groups) {
    Workspace workspace{{}, std::vector<Passing>(group)};
    for (int64_t first = groups.begin * group; first < groups.end * group; first += group) {
      Queries own;
      for (int64_t i = first; i < std::min(first + group, count); ++i) {
        if (is_posted_[queries[i]] == 0) own.push_back(queries[i]);
      }
      if (own.empty()) continue;
      tally("censused", std::ssize(own));
      const std::span passing = std::span(workspace.passing).first(own.size());
      for (Passing& each : passing) each.clear();
      for (int64_t list = 0; list < args_.lists.count; ++list) census_.add(list, own, passing);
      for (size_t i = 0; i < own.size(); ++i) {
        order_.keep_best(own[i], needs_[own[i]], passing[i]);
        take(own[i], passing[i], workspace);
      }
    }
  });
}

bool Router::may_pool() {
  if (vectors_ == nullptr || !widens(args_)) return false;
  if (!pool_) {
    pool_ =
        std::make_unique<Pool>(args_, *vectors_, census_.listed, order_, batch_, needs_, leaders_);
  }
  return true;
}

// Returns whether the queries now have their results. It tests all rows, which a lone query would
// not repay.
bool Router::pool_shared_rows(const Queries& queries) {
  if (queries.size() < 2 || !census_.own.conditions().empty() || !may_pool()) return false;
  census_.shared.count(context_);  // so that all threads test the rows
  Passing passing;
  for (int64_t list = 0; list < args_.lists.count; ++list) {
    census_.add(list, std::span(queries).first(1), {&passing, 1});
  }
  Pool::Workspace workspace(*pool_);
  if (!pool_->repays(workspace, passing, queries)) return false;
  passing.rows.resize(passing.total + kLanes);
  uint32_t* end = passing.rows.data();
  for (const Passing::Part& part : passing.parts) {
    end = census_.shared.append(end, rows_of(args_.lists, part.list));
  }
  if (pool_->run(context_, workspace, passing, queries)) return true;
  vectors_ = nullptr;  // The same rows would fail again.
  return false;
}

void Router::take_posted(const Queries& queries) {
  if (!postings_) return;
  const std::vector<Queries> groups = postings_->alike(queries);
  const bool pools = may_pool();
  const SerialContext alone;
  for_each_range(context_, std::ssize(groups), args_.lists.rows / 4, [&](Range own) {
    Workspace workspace{{}, std::vector<Passing>(2)};
    std::optional<Pool::Workspace> pooled;
    if (pools) pooled.emplace(*pool_);
    Passing &all = workspace.passing[0], &best = workspace.passing[1];
    for (const Queries& group : std::span(groups).subspan(own.begin, own.size())) {
      all.clear();
      if (!postings_->find(group, all)) continue;
      for (const uint32_t query : group) is_posted_[query] = 1;
      if (pools && pool_->repays(*pooled, all, group) && pool_->run(alone, *pooled, all, group))
        continue;
      for (const uint32_t query : group) {
        best = all;
        order_.keep_best(query, needs_[query], best);
        postings_->unlist_crowded(best);
        take(query, best, workspace);
      }
    }
  });
}

void Router::take(uint32_t query, const Passing& passing, Workspace& workspace) {
  census_.listed.run(workspace.listed, batch_.begin, query, passing, leaders_);
  for (const Passing::Part& part : passing.parts) {
    if (part.first == Passing::kNotListed)
      to_scan_[query].push_back({static_cast<uint32_t>(part.list), part.score});
  }
}

}  // namespace torchpq::TORCHPQ_SET
