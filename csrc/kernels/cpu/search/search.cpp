#include "kernels/cpu/search/search.h"

#include <vector>

#include "kernels/cpu/search/batches.h"
#include "kernels/cpu/search/plan.h"
#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Offers the rows of lists to the leaders of a batch of queries.
class Searcher {
 public:
  Searcher(const CpuContext& context, std::span<Method* const> methods, const bool* mask)
      : context_(context), methods_(methods), mask_(mask), own_scanners_(methods.size()) {}

  void search(const Lists& lists, Range batch, Leaders& leaders) {
    const int64_t k = leaders.k();
    if (lists.flat() && k >= 64 && lists.ends[0] >= 8 * k && lists.ends[0] <= 1024 * k) {
      search_from_guess(lists, batch, leaders);
    } else {
      search_afresh(lists, 1, batch, leaders);
    }
  }

 private:
  using Scanners = std::vector<std::unique_ptr<Scanner>>;  // by method, made when needed

  void search_afresh(const Lists& lists, int64_t step, Range batch, Leaders& leaders) {
    for_each_item(context_, batch.size(), 10, [&](int64_t query) { leaders.reset(query); });
    run(lists, step, batch, leaders);
  }

  // For a large k most of the time would go on rows that lead only for a while. So each query's
  // bar starts from a sample, and the few queries that then find too little are searched again.
  void search_from_guess(const Lists& all, Range batch, Leaders& leaders) {
    const int64_t step = std::max<int64_t>(16, leaders.k() / 64);
    const int64_t sample_rows = all.ends[0] / step;
    const double expected = static_cast<double>(leaders.k()) / static_cast<double>(step);
    Leaders sample(context_, batch.size(),
                   static_cast<int64_t>(expected + 3 * std::sqrt(expected) + 2));
    search_afresh(all_rows(sample_rows), step, batch, sample);
    for_each_item(context_, batch.size(), 10 * sample.k(),
                  [&](int64_t query) { leaders.reset(query, sample.tighten(query)); });
    run(all, 1, batch, leaders);

    std::vector<int64_t> probes(batch.size(), -1);
    for (int64_t query = 0; query < batch.size(); ++query) {
      if (leaders.has_k(query) || leaders.bar(query) == kNoKey) continue;
      leaders.reset(query);
      probes[query] = 0;
    }
    run({all.starts, all.ends, 1, probes.data(), 1}, 1, batch, leaders);
  }

  void run(const Lists& lists, int64_t step, Range batch, Leaders& leaders) {
    const Plan plan(context_, lists, batch.size(), leaders.k(), methods_);
    for (const Task& task : plan.tasks()) methods_[task.method]->make_ready(context_);
    run_workers(context_, plan.threads(), std::ssize(plan.tasks()), [&](Queue& queue) {
      Scanners fresh(methods_.size());
      Scanners& scanners = plan.threads() == 1 ? own_scanners_ : fresh;
      for (int64_t index = 0; queue.take(index);) {
        const Task& task = plan.tasks()[index];
        std::unique_ptr<Scanner>& scanner = scanners[task.method];
        if (!scanner) scanner = methods_[task.method]->scanner();
        scanner->run({task.list, task.rows, step, mask_, batch.begin, task.queries, index},
                     leaders);
      }
    });
  }

  const CpuContext& context_;
  std::span<Method* const> methods_;
  const bool* mask_;
  Scanners own_scanners_;  // the calling thread's, which keep what they have learnt of the rows
};

template <class Score>
Score score_from(uint32_t cost, Metric metric) {
  if constexpr (std::is_same_v<Score, float>) {
    const float value = cost == key_cost(kNoKey) ? kInfinity : from_ordered_bits(cost);
    return metric == Metric::kL2 ? value : 0 - value;
  } else {
    return static_cast<Score>(std::min<uint32_t>(cost, INT32_MAX));
  }
}

template <class Score>
void write_results(Leaders& leaders, int64_t query, Metric metric, bool sorted,
                   const TopK<Score>& top, int64_t first) {
  Score* scores = top.scores + first;
  int64_t* indices = top.indices + first;
  // The keys are sorted in the memory that their rows end up in.
  auto* keys = reinterpret_cast<Key*>(indices);
  const int64_t found = leaders.finish(query, !sorted, keys);
  for (int64_t i = 0; i < found; ++i) {
    const Key key = std::rotl(keys[i], sorted ? 0 : 32);
    scores[i] = score_from<Score>(key_cost(key), metric);
    indices[i] = key_row(key);
  }
  std::fill(scores + found, scores + top.k, score_from<Score>(key_cost(kNoKey), metric));
  std::fill(indices + found, indices + top.k, -1);
  if (top.ids == nullptr) return;
  for (int64_t i = 0; i < found; ++i) top.ids[first + i] = top.row_ids[indices[i]];
  std::fill_n(top.ids + first + found, top.k - found, -1);
}

}  // namespace

template <class Score>
void search(const CpuContext& context, const TopK<Score>& top, const Lists& lists,
            std::span<Method* const> methods, Metric metric, bool sorted) {
  const int64_t k = std::clamp<int64_t>(top.rows, 1, top.k);
  const Batches batches = plan_batches(context, lists, top.queries, k, methods);
  fault_in(context, top.scores, top.queries * top.k);
  fault_in(context, top.indices, top.queries * top.k);
  if (top.ids != nullptr) fault_in(context, top.ids, top.queries * top.k);
  const SerialContext alone;
  if (batches.workers > 1) {
    methods = methods.subspan(batches.method, 1);
    methods[0]->make_ready(context);
  }
  const CpuContext& helpers = batches.workers > 1 ? alone : context;

  run_workers(context, batches.workers, batches.count, [&](Queue& queue) {
    Leaders leaders(helpers, ceil_div(top.queries, batches.count), k);
    Searcher searcher(helpers, methods, top.mask);
    for (int64_t index = 0; queue.take(index);) {
      const Range batch = Range{0, top.queries}.part(index, batches.count);
      Lists own = lists;
      if (own.probes != nullptr) own.probes += batch.begin * own.nprobe;
      searcher.search(own, batch, leaders);
      for_each_item(helpers, batch.size(), 20 * top.k, [&](int64_t query) {
        write_results(leaders, query, metric, sorted, top, (batch.begin + query) * top.k);
      });
    }
  });
}

template void search(const CpuContext&, const TopK<float>&, const Lists&, std::span<Method* const>,
                     Metric, bool);
template void search(const CpuContext&, const TopK<int32_t>&, const Lists&,
                     std::span<Method* const>, Metric, bool);

}  // namespace torchpq::TORCHPQ_SET
