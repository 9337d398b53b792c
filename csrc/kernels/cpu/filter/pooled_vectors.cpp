#include "kernels/cpu/filter/pooled_vectors.h"

#include "kernels/cpu/search/plain_rounder.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Calls body(place) for each row. A burst of prefetches for all of them would mostly be dropped.
template <class Body>
void for_each_fetched(const RowMemory& memory, Rows rows, const Body& body) {
  constexpr int64_t kLead = 8;
  for (int64_t i = 0; i < std::ssize(rows) + kLead; ++i) {
    if (i < std::ssize(rows)) memory.fetch(rows[i]);
    if (i >= kLead) body(i - kLead);
  }
}

class PooledScorer final : public Scorer {
 public:
  PooledScorer(const PooledLists& lists, int64_t& scored)
      : lists_(lists),
        dim_(lists.search.dim),
        scored_(scored),
        own_(lists.vectors.scorer()),
        query_(lists.search, *own_),
        values_(dim_) {}

  void score(Target target, Rows rows, float* scores) override {
    if (!target.asker) {
      for_each_fetched(lists_.memory, rows, [&](int64_t i) {
        read(rows[i], values_.data());
        scores[i] = score_of<Metric::kL2>(target.query, values_.data(), dim_);
      });
      return;
    }
    scored_ += std::ssize(rows);
    const uint32_t query = *target.asker;
    const Key last = lists_.last_keys[query];
    for (size_t first = 0, end = 1; first < rows.size(); first = end++) {
      const int64_t list = lists_.list_of(rows[first]);
      while (end < rows.size() && lists_.list_of(rows[end]) == list) ++end;
      if (last != kNoKey && lists_.order.key_of(query, list) > last) {
        std::fill(scores + first, scores + end, kNan);
        continue;
      }
      query_.set(list, lists_.first_query, query);
      query_.score(rows.subspan(first, end - first), scores + first);
    }
  }

  void read(uint32_t row, float* to) const override {
    own_->read(row, to);
    if (lists_.search.centroids == nullptr) return;
    for_each_vector(dim_, [to, centroid = centroid_of(row)](int64_t i, auto lanes) {
      store(to + i, load_floats(to + i, lanes) + load_floats(centroid + i, lanes));
    });
  }

  float largest_offset(Rows rows) const override {
    if (lists_.search.centroids == nullptr) return 0;
    F32 largest{};
    const float* before = nullptr;
    for (const uint32_t row : rows) {
      const float* centroid = centroid_of(row);
      if (std::exchange(before, centroid) == centroid) continue;
      F32 own{};
      for_each_vector(dim_, [&](int64_t i, auto lanes) {
        own = greater(magnitude(load_floats(centroid + i, lanes)), own);
      });
      largest = greater(own, largest);
    }
    return reduce(largest, greater);
  }

 private:
  const float* centroid_of(uint32_t row) const {
    return lists_.search.centroid(lists_.list_of(row));
  }

  const PooledLists& lists_;
  int64_t dim_;
  int64_t& scored_;
  std::unique_ptr<Scorer> own_;
  ListQuery query_;
  Buffer<float> values_;
};

// Reads each row once, where a PlainRounder would read it twice.
class PooledRounder final : public Rounder {
 public:
  PooledRounder(const PooledLists& lists, std::unique_ptr<Scorer> reader, Width width)
      : Rounder(0),
        memory_(lists.memory),
        reader_(std::move(reader)),
        read_(lists.search.dim, tile_rows_for(lists.search.dim)),
        plain_(read_, lists.search.dim, width) {
    std::iota(places_.begin(), places_.end(), 0);
  }

  Grid fill(Rows rows, WordTile& tile) override {
    for_each_fetched(memory_, rows, [&](int64_t i) { reader_->read(rows[i], read_.at(i)); });
    return plain_.fill(std::span(places_).first(rows.size()), tile);
  }

 private:
  RowMemory memory_;
  std::unique_ptr<Scorer> reader_;
  ReadRows read_;
  PlainRounder<ReadRows> plain_;
  std::array<uint32_t, kTileRows> places_;
};

}  // namespace

double PooledVectors::cycles_per_row() const {
  return lists_.vectors.cycles_per_row() + 2 * cycles_per_score(lists_.search.dim);
}

std::unique_ptr<Scorer> PooledVectors::scorer() const {
  return std::make_unique<PooledScorer>(lists_, scored_);
}

Cycles PooledVectors::rounding_cycles() const {
  return plain_rounding_cycles(lists_.search.dim, cycles_per_row());
}

std::unique_ptr<Rounder> PooledVectors::rounder(Width width) const {
  return std::make_unique<PooledRounder>(lists_, scorer(), width);
}

}  // namespace torchpq::TORCHPQ_SET
