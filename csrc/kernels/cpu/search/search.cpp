#include "kernels/cpu/search/search.h"

#include <vector>

#include "kernels/cpu/search/plan.h"

namespace torchpq::TORCHPQ_SET {
namespace {

void run_plan(const CpuContext& context, const Plan& plan, std::span<Method* const> methods,
              const bool* mask, int64_t first_query, Leaders& leaders) {
  run_workers(context, plan.threads(), std::ssize(plan.tasks()), [&](Queue& queue) {
    std::vector<std::unique_ptr<Scanner>> scanners(methods.size());
    for (int64_t index = 0; queue.take(index);) {
      const Task& task = plan.tasks()[index];
      std::unique_ptr<Scanner>& scanner = scanners[task.method];
      if (!scanner) scanner = methods[task.method]->scanner();
      scanner->run({task.list, task.rows, mask, first_query, task.queries}, leaders);
    }
  });
}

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
void write_results(Leaders& leaders, int64_t query, Metric metric, bool sorted, int64_t k,
                   Score* scores, int64_t* indices) {
  // The keys are sorted in the memory that their rows end up in.
  auto* keys = reinterpret_cast<Key*>(indices);
  const int64_t found = leaders.finish(query, !sorted, keys);
  for (int64_t i = 0; i < found; ++i) {
    const Key key = std::rotl(keys[i], sorted ? 0 : 32);
    scores[i] = score_from<Score>(key_cost(key), metric);
    indices[i] = key_row(key);
  }
  std::fill(scores + found, scores + k, score_from<Score>(key_cost(kNoKey), metric));
  std::fill(indices + found, indices + k, -1);
}

}  // namespace

template <class Score>
void search(const CpuContext& context, const TopK<Score>& top, const Lists& lists,
            std::span<Method* const> methods, Metric metric, bool sorted) {
  constexpr int64_t kMaxBatch = 1 << 16;
  const int64_t k = std::clamp<int64_t>(top.rows, 1, top.k);
  const int64_t bytes_per_query = Leaders::bytes_per_query(k) + 8 * lists.nprobe;
  const int64_t batches =
      ceil_div(top.queries, std::clamp<int64_t>(kScratchLimit / 4 / bytes_per_query, 1, kMaxBatch));
  Leaders leaders(ceil_div(top.queries, batches), k);

  std::vector<Cycles> cycles;
  for (const Method* method : methods) cycles.push_back(method->cycles());
  std::vector<bool> prepared(methods.size());

  for (int64_t index = 0; index < batches; ++index) {
    const Range batch = Range{0, top.queries}.part(index, batches);
    const Plan plan(context, lists, batch, cycles);
    for (const Task& task : plan.tasks()) {
      if (prepared[task.method]) continue;
      methods[task.method]->prepare(context);
      prepared[task.method] = true;
    }
    for_each_item(context, batch.size(), 10, [&](int64_t query) { leaders.reset(query); });
    run_plan(context, plan, methods, top.mask, batch.begin, leaders);
    for_each_item(context, batch.size(), 20 * top.k, [&](int64_t query) {
      const int64_t first = (batch.begin + query) * top.k;
      write_results(leaders, query, metric, sorted, top.k, top.scores + first, top.indices + first);
    });
  }
}

template void search(const CpuContext&, const TopK<float>&, const Lists&, std::span<Method* const>,
                     Metric, bool);
template void search(const CpuContext&, const TopK<int32_t>&, const Lists&,
                     std::span<Method* const>, Metric, bool);

}  // namespace torchpq::TORCHPQ_SET
