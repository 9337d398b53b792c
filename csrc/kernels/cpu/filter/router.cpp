#include "kernels/cpu/filter/router.h"

#include <numeric>

#include "kernels/cpu/floats.h"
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

Router::Router(const CpuContext& context, const Search& args, int64_t dim, const SharedRows& shared,
               const ListedScan& listed, Range batch, Leaders& leaders)
    : context_(context),
      args_(args),
      dim_(dim),
      batch_(batch),
      leaders_(leaders),
      census_{args.lists, shared, *leaders.tests(), listed, may_skip_lists(args)},
      needs_(batch.size(), INT64_MAX),
      to_scan_(batch.size()) {
  Queries queries(batch.size());
  std::iota(queries.begin(), queries.end(), 0);
  if (may_skip_lists(args)) {
    // A batch that reads every row anyway hardly feels one more pass over a column.
    if (batch.size() * args.lists.nprobe >= args.lists.count) post_if_cheaper_than(kForever);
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

const float* Router::vector_of(uint32_t query) const {
  return static_cast<const float*>(args_.queries) + (batch_.begin + query) * dim_;
}

Metric Router::ranking_metric() const {
  return args_.metric == Metric::kL2 ? Metric::kL2 : Metric::kIp;
}

// (queries, width), as a search without a filter would choose them.
Router::Ranking Router::best_lists(const Queries& queries, int64_t width) const {
  const int64_t count = std::ssize(queries);
  const float* vectors = vector_of(0);
  const Buffer<float> gathered(count < batch_.size() ? count * dim_ : 0);
  if (count < batch_.size()) {
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(vector_of(queries[i]), dim_, &gathered[i * dim_]);
    vectors = gathered.data();
  }
  Ranking best{Buffer<int64_t>(count * width), Buffer<float>(count * width)};
  const TopK top{width, best.scores.data(), best.lists.data()};
  search_strided(context_, {vectors, count, ranking_metric(), {args_.lists.count}, top},
                 {{args_.filter.centroids, Dtype::kFloat32}, dim_}, dim_);
  return best;
}

// Ranks ever more lists for the queries that have not found enough rows. Returns those that are on
// course for so many lists that it is quicker to count in all of them first.
Router::Queries Router::walk_best_lists(Queries queries) {
  const int64_t lists = args_.lists.count;
  Queries far;
  for (int64_t width = std::min(lists, args_.lists.nprobe * 3 / 2 + 4); !queries.empty();) {
    const Ranking best = best_lists(queries, width);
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
    for (size_t i = 0; i < queries.size(); ++i) {
      if (wanted[i] == 0) continue;
      const bool is_near = wanted[i] <= lists / 3;
      (is_near ? again : far).push_back(queries[i]);
      if (is_near) width = std::max(width, wanted[i]);
    }
    tally("ranked_again", std::ssize(again));
    queries = std::move(again);
  }
  return far;
}

// Returns 0 if the query has all its lists now, or else how many to rank for it next.
int64_t Router::walk(uint32_t query, std::span<const int64_t> best, const float* scores,
                     Workspace& workspace) {
  int64_t held = 0;
  for (const int64_t list : best.first(args_.lists.nprobe)) {
    if (list >= 0) held += rows_of(args_.lists, list).size();
  }
  const int64_t k = std::min(args_.top.k, kMaxSearchRows);
  const int64_t need = needs_[query] = std::max(held, k + census_.own.excluded_ids(query));
  if (take_posted(query, workspace)) return 0;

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
  post_if_cheaper_than(static_cast<double>(count));
  census_.shared.count(context_);  // so that all threads test the rows, however few the queries
  const int64_t group =
      std::min<int64_t>(ceil_div<int64_t>(count, context_.threads()), Census::kMostQueries);
  const int64_t cycles = group * (100 * args_.lists.count + args_.lists.rows);
  for_each_range(context_, ceil_div(count, group), cycles, [&](Range groups) {
    Workspace workspace{{}, std::vector<Passing>(group)};
    for (int64_t first = groups.begin * group; first < groups.end * group; first += group) {
      Queries own;
      for (int64_t i = first; i < std::min(first + group, count); ++i) {
        if (!take_posted(queries[i], workspace)) own.push_back(queries[i]);
      }
      if (own.empty()) continue;
      tally("censused", std::ssize(own));
      const std::span passing = std::span(workspace.passing).first(own.size());
      for (Passing& each : passing) each.clear();
      for (int64_t list = 0; list < args_.lists.count; ++list) census_.add(list, own, passing);
      for (size_t i = 0; i < own.size(); ++i) {
        keep_best_lists(own[i], passing[i]);
        take(own[i], passing[i], workspace);
      }
    }
  });
}

bool Router::take_posted(uint32_t query, Workspace& workspace) {
  Passing& passing = workspace.passing[0];
  passing.clear();
  if (!postings_ || !postings_->find(query, passing)) return false;
  keep_best_lists(query, passing);
  take(query, passing, workspace);
  return true;
}

// Of parts that are in the order of their lists. The scores have the bits of best_lists().
void Router::keep_best_lists(uint32_t query, Passing& passing) const {
  if (passing.total <= needs_[query]) return;
  const int64_t count = std::ssize(passing.parts);
  const Buffer<Key> keys(count + kKeyPadding);
  constexpr int64_t kAtOnce = 4;  // so that their sums overlap
  with_metric(ranking_metric(), [&](auto metric) {
    for (int64_t first = 0; first < count; first += kAtOnce) {
      std::array<const float*, kAtOnce> centroids;
      for (int64_t i = 0; i < kAtOnce; ++i) {
        centroids[i] =
            args_.filter.centroids + passing.parts[std::min(first + i, count - 1)].list * dim_;
      }
      const auto scores = scores_of<metric()>(vector_of(query), centroids, dim_);
      for (int64_t i = first; i < std::min(first + kAtOnce, count); ++i) {
        const float score = passing.parts[i].score = scores[i - first];
        const float cost = metric() == Metric::kL2 ? score : 0 - score;
        keys[i] = make_key(std::isnan(cost) ? key_cost(kNoKey) : ordered_bits(cost), i);
      }
    }
  });
  const Buffer<Key> sorted(count);
  sort_least(std::span(keys.data(), count), std::span(sorted.data(), count));
  std::vector<Passing::Part> best;
  best.reserve(count);
  for (passing.total = 0; passing.total < needs_[query]; passing.total += best.back().count) {
    best.push_back(passing.parts[key_row(sorted[std::ssize(best)])]);
  }
  passing.parts = std::move(best);
}

void Router::take(uint32_t query, const Passing& passing, Workspace& workspace) {
  census_.listed.run(workspace.listed, batch_.begin, query, passing, leaders_);
  for (const Passing::Part& part : passing.parts) {
    if (part.first == Passing::kNotListed)
      to_scan_[query].push_back({static_cast<uint32_t>(part.list), part.score});
  }
}

}  // namespace torchpq::TORCHPQ_SET
