#include "kernels/cpu/search/driver.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cpu/filter/router.h"
#include "kernels/cpu/search/batches.h"
#include "kernels/cpu/search/plan.h"
#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Offers the rows of lists to the leaders of a batch of queries.
class Searcher {
 public:
  Searcher(const CpuContext& context, std::span<Method* const> methods, const SharedRows& shared,
           RowMemory memory)
      : context_(context),
        methods_(methods),
        shared_(shared),
        memory_(memory),
        own_scanners_(methods.size()) {}

  // `passing` are the rows of a flat search that pass for all queries.
  void search(const Lists& lists, int64_t passing, Range batch, Leaders& leaders) {
    const int64_t k = leaders.k();
    if (lists.nprobe == 0) return;
    if (lists.flat() && k >= 64 && lists.rows >= 8 * k && passing <= 1024 * k) {
      search_from_guess(lists, batch, leaders);
    } else {
      run(lists, 1, batch, leaders);
    }
  }

 private:
  using Scanners = std::vector<std::unique_ptr<Scanner>>;  // by method, made when needed

  // For a large k most of the time would go on rows that lead only for a while. So each query's
  // bar starts from a sample, and the few queries that then find too little are searched again.
  void search_from_guess(const Lists& all, Range batch, Leaders& leaders) {
    const int64_t step = std::max<int64_t>(16, leaders.k() / 64);
    const double expected = static_cast<double>(leaders.k()) / static_cast<double>(step);
    Leaders sample(context_, batch.size(),
                   static_cast<int64_t>(expected + 3 * std::sqrt(expected) + 2));
    sample.set_tests(leaders.tests());
    const auto is_scanned = [&](int64_t query) {
      return all.probes == nullptr || all.probes[query] == 0;
    };
    tally("sampled", batch.size());
    for_each_item(context_, batch.size(), 10, [&](int64_t query) { sample.reset(query); });
    run({.rows = all.rows / step, .probes = all.probes}, step, batch, sample);
    for_each_item(context_, batch.size(), 10 * sample.k(), [&](int64_t query) {
      if (is_scanned(query)) leaders.reset(query, sample.tighten(query));
    });
    run(all, 1, batch, leaders);

    std::vector<int64_t> probes(batch.size(), -1);
    for (int64_t query = 0; query < batch.size(); ++query) {
      if (!is_scanned(query) || leaders.has_k(query) || leaders.bar(query) == kNoKey) continue;
      leaders.reset(query);
      probes[query] = 0;
      tally("fell_back");
    }
    run({.rows = all.rows, .probes = probes.data()}, 1, batch, leaders);
  }

  void run(const Lists& lists, int64_t step, Range batch, Leaders& leaders) {
    const Plan plan(context_, lists, shared_, step, batch.size(), leaders.k(), methods_);
    for (const Task& task : plan.tasks()) methods_[task.method]->make_ready(context_);
    // A tie goes to the lower row, so only a row's first k copies can win, unless tests part them.
    const int64_t useful_copies = leaders.only_count() || leaders.is_picky() ? 0 : leaders.k();
    run_workers(context_, plan.threads(), std::ssize(plan.tasks()), [&](Queue& queue) {
      Scanners fresh(methods_.size());
      Scanners& scanners = plan.threads() == 1 ? own_scanners_ : fresh;
      for (int64_t index = 0; queue.take(index);) {
        const Task& task = plan.tasks()[index];
        std::unique_ptr<Scanner>& scanner = scanners[task.method];
        if (!scanner) scanner = methods_[task.method]->scanner();
        tally(methods_[task.method]->name());
        const Task& next = plan.tasks()[std::min(index + 1, std::ssize(plan.tasks()) - 1)];
        scanner->run({task.list,
                      task.rows,
                      step,
                      &shared_,
                      &memory_,
                      batch.begin,
                      task.queries,
                      index,
                      plan.probe_scores(task),
                      next.rows.begin,
                      {},
                      useful_copies},
                     leaders);
      }
    });
  }

  const CpuContext& context_;
  std::span<Method* const> methods_;
  const SharedRows& shared_;
  RowMemory memory_;
  Scanners own_scanners_;  // the calling thread's, which keep what they have learnt of the rows
};

uint32_t score_bits(uint32_t cost, Metric metric) {
  if (metric == Metric::kHamming) return std::min<uint32_t>(cost, INT32_MAX);
  const float value = cost == key_cost(kNoKey) ? kInfinity : from_ordered_bits(cost);
  return std::bit_cast<uint32_t>(metric == Metric::kL2 ? value : 0 - value);
}

// The least key that scores worse than the threshold.
Key bar_for(float threshold, Metric metric) {
  if (metric == Metric::kHamming) {
    if (!(threshold >= 0)) return 0;
    return make_key(static_cast<uint32_t>(std::min(threshold, 0x1p31F)), key_row(kNoKey));
  }
  if (std::isnan(threshold)) return make_key(ordered_bits(-kInfinity), 0);
  const float cost = metric == Metric::kL2 ? 0 + threshold : 0 - threshold;
  return make_key(ordered_bits(cost), key_row(kNoKey));
}

void start(const CpuContext& context, const Search& args, Range batch, Leaders& leaders) {
  for_each_item(context, batch.size(), 10, [&](int64_t query) {
    const bool counts = leaders.only_count();
    leaders.reset(query,
                  counts ? bar_for(args.top.thresholds[batch.begin + query], args.metric) : kNoKey);
  });
}

void finish(const CpuContext& context, const Search& args, Range batch, Leaders& leaders) {
  const TopK& top = args.top;
  for_each_item(context, batch.size(), 20 * top.k, [&](int64_t query) {
    if (leaders.only_count()) {
      top.counts[batch.begin + query] = leaders.count(query);
    } else {
      write_results(leaders, query, top, args.metric, (batch.begin + query) * top.k);
    }
  });
}

void fault_in_results(const CpuContext& context, const TopK& top, int64_t queries) {
  if (top.counts != nullptr) return;
  fault_in(context, static_cast<uint32_t*>(top.scores), queries * top.k);
  fault_in(context, top.indices, queries * top.k);
  if (top.ids != nullptr) fault_in(context, top.ids, queries * top.k);
}

void check_lists(const CpuContext& context, const Lists& lists, int64_t queries) {
  using std::to_string;
  for (int64_t list = 0; list < lists.count; ++list) {
    const auto [start, end] = rows_of(lists, list);
    if (start < 0 || start > end || end > lists.rows) {
      throw std::runtime_error(
          "torchpq: list_starts and list_ends must satisfy 0 <= start <= end <= " +
          to_string(lists.rows) + ", got " + to_string(start) + " and " + to_string(end) +
          " for list " + to_string(list));
    }
  }
  if (lists.probes == nullptr) return;
  for_each_item(context, queries * lists.nprobe, 1, [&](int64_t i) {
    if (lists.probes[i] < -1 || lists.probes[i] >= lists.count) {
      throw std::runtime_error("torchpq: probes must be -1 to " + to_string(lists.count - 1) +
                               ", got " + to_string(lists.probes[i]));
    }
  });
}

}  // namespace

void write_results(Leaders& leaders, int64_t query, const TopK top, Metric metric, int64_t first) {
  uint32_t* scores = static_cast<uint32_t*>(top.scores) + first;
  int64_t* indices = top.indices + first;
  // The keys are sorted in the memory that their rows end up in.
  auto* keys = reinterpret_cast<Key*>(indices);
  const int64_t found = leaders.finish(query, !top.sorted, keys);
  for (int64_t i = 0; i < found; ++i) {
    const Key key = std::rotl(keys[i], top.sorted ? 0 : 32);
    scores[i] = score_bits(key_cost(key), metric);
    indices[i] = key_row(key);
  }
  std::fill(scores + found, scores + top.k, score_bits(key_cost(kNoKey), metric));
  std::fill(indices + found, indices + top.k, -1);
  if (top.ids == nullptr) return;
  for (int64_t i = 0; i < found; ++i) top.ids[first + i] = top.row_ids[indices[i]];
  std::fill_n(top.ids + first + found, top.k - found, -1);
}

void drive(const CpuContext& context, const Search& given, RowMemory memory,
           std::span<Method* const> methods, const Vectors* vectors) {
  check_lists(context, given.lists, given.count);
  Search args = given;
  if (args.lists.count == 0) args.lists = Lists{0};
  const Lists& lists = args.lists;
  std::optional<ListedScan> listed;
  if (Router::is_needed(args)) listed.emplace(context, args, memory, methods);
  for (Method* const& method : methods) {
    if (is_preferred(method->name()) && method->serves()) methods = {&method, 1};
  }
  if (methods.size() == 1 || is_preferred("listed"))
    vectors = nullptr;  // A test steers the search.
  const SharedRows shared(context, args);
  const int64_t passing = lists.flat() ? shared.count(context) : lists.rows;
  const int64_t k = args.top.counts != nullptr ? Leaders::kOnlyCount
                                               : std::clamp<int64_t>(lists.rows, 1, args.top.k);
  const Batches batches = plan_batches(context, args, passing, k, methods);
  fault_in_results(context, args.top, args.count);
  const SerialContext alone;
  if (batches.workers > 1) {
    methods = methods.subspan(batches.method, 1);
    methods[0]->make_ready(context);
  }
  const CpuContext& helpers = batches.workers > 1 ? alone : context;

  run_workers(context, batches.workers, batches.count, [&](Queue& queue) {
    Leaders leaders(helpers, ceil_div(args.count, batches.count), k);
    Searcher searcher(helpers, methods, shared, memory);
    for (int64_t index = 0; queue.take(index);) {
      const Range batch = Range{0, args.count}.part(index, batches.count);
      const OwnTests tests(helpers, args, batch);
      leaders.set_tests(&tests);
      start(helpers, args, batch, leaders);
      if (listed) {
        const Router router(helpers, args, vectors, shared, *listed, batch, leaders);
        searcher.search(router.lists(), passing, batch, leaders);
      } else {
        searcher.search(lists.from_query(batch.begin), passing, batch, leaders);
      }
      finish(helpers, args, batch, leaders);
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
