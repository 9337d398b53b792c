#include "kernels/cpu/filter/list_order.h"

#include "kernels/cpu/floats.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The place of the entry with which the sizes add up to `need`, if they are taken by cost and then
// by place. Halving the range of the costs is several times quicker than sorting them.
size_t last_needed(std::span<const uint32_t> costs, std::span<const uint32_t> sizes, int64_t need) {
  uint32_t low = 0;
  uint32_t high = UINT32_MAX;
  int64_t ahead = 0;  // the sizes of those that cost less than `low`
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    uint32_t within = 0;
    for (size_t i = 0; i < costs.size(); ++i) within += sizes[i] & -uint32_t{costs[i] <= middle};
    if (within >= need) {
      high = middle;
    } else {
      low = middle + 1;
      ahead = within;
    }
  }
  for (size_t i = 0;; ++i) {
    if (costs[i] != low) continue;
    ahead += sizes[i];
    if (ahead >= need) return i;
  }
}

}  // namespace

uint32_t ListOrder::cost_of(float score) const {
  if (std::isnan(score)) return key_cost(kNoKey);
  return ordered_bits(metric_ == Metric::kL2 ? score : 0 - score);
}

Key ListOrder::key_of(uint32_t query, int64_t list) const {
  float score = 0;
  with_metric(metric_, [&](auto metric) {
    score = score_of<metric()>(vector_of(query), centroids_ + list * dim_, dim_);
  });
  return make_key(cost_of(score), list);
}

void ListOrder::keep_best(uint32_t query, int64_t need, Passing& passing) const {
  if (passing.total <= need) return;
  const int64_t count = std::ssize(passing.parts);
  const Buffer<Key> keys(count + kKeyPadding);
  constexpr int64_t kAtOnce = 4;  // so that their sums overlap
  with_metric(metric_, [&](auto metric) {
    for (int64_t first = 0; first < count; first += kAtOnce) {
      std::array<const float*, kAtOnce> centroids;
      for (int64_t i = 0; i < kAtOnce; ++i) {
        centroids[i] = centroids_ + passing.parts[std::min(first + i, count - 1)].list * dim_;
      }
      const auto scores = scores_of<metric()>(vector_of(query), centroids, dim_);
      for (int64_t i = first; i < std::min(first + kAtOnce, count); ++i) {
        passing.parts[i].score = scores[i - first];
        keys[i] = make_key(cost_of(scores[i - first]), i);
      }
    }
  });
  const Buffer<Key> sorted(count);
  sort_least(std::span(keys.data(), count), std::span(sorted.data(), count));
  std::vector<Passing::Part> best;
  best.reserve(count);
  for (passing.total = 0; passing.total < need; passing.total += best.back().count) {
    best.push_back(passing.parts[key_row(sorted[std::ssize(best)])]);
  }
  passing.parts = std::move(best);
}

void ListOrder::find_last_keys(std::span<const uint32_t> queries, std::span<const int64_t> needs,
                               const Passing& passing, std::span<Key> keys) const {
  const auto takes_all = [&](uint32_t query) { return passing.total <= needs[query]; };
  for (const uint32_t query : queries) keys[query] = kNoKey;
  if (std::ranges::all_of(queries, takes_all)) return;

  const int64_t count = std::ssize(passing.parts);
  std::array<const float*, kMostQueries> vectors;
  for (size_t i = 0; i < kMostQueries; ++i) vectors[i] = vector_of(queries[i % queries.size()]);
  std::vector<uint32_t> sizes(count);
  const Buffer<uint32_t> costs(kMostQueries * count);
  with_metric(metric_, [&](auto metric) __attribute__((flatten)) {
    for (int64_t part = 0; part < count; ++part) {
      sizes[part] = static_cast<uint32_t>(passing.parts[part].count);
      const auto scores =
          scores_of<metric()>(centroids_ + passing.parts[part].list * dim_, vectors, dim_);
      unrolled<kMostQueries>([&](auto i) { costs[i * count + part] = cost_of(scores[i]); });
    }
  });
  for (int64_t i = 0; i < std::ssize(queries); ++i) {
    if (takes_all(queries[i])) continue;
    const std::span own(&costs[i * count], count);
    const size_t last = last_needed(own, sizes, needs[queries[i]]);
    keys[queries[i]] = make_key(own[last], passing.parts[last].list);
  }
}

}  // namespace torchpq::TORCHPQ_SET
