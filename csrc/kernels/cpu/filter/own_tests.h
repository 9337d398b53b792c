// What a row of SharedRows must still pass for one query of a batch: the conditions that differ
// between queries, and the exclusion.
#pragma once

#include <optional>

#include "kernels/cpu/filter/shared_rows.h"

namespace torchpq::TORCHPQ_SET {

class OwnTests {
 public:
  OwnTests(const CpuContext& context, const Search& args, Range batch) {
    const Filter& filter = args.filter;
    const int64_t rows = args.lists.rows;
    const Range queries{filter.first_query + batch.begin, filter.first_query + batch.end};
    for (const Condition& condition : filter.conditions) {
      if (is_for_all(condition, args)) continue;
      conditions_.emplace_back(context, condition, rows, queries, RowTest::kForManyRows);
    }
    std::ranges::sort(conditions_, {}, &RowTest::cycles_per_row);
    if (filter.exclusion.width == 0) return;
    exclusion_.emplace(context, filter.exclusion, rows, queries, RowTest::kForFewRows);
  }

  static int64_t bytes_per_query(const Filter& filter) {
    int64_t bytes = RowTest::bytes_per_query(filter.exclusion, RowTest::kForFewRows);
    for (const Condition& condition : filter.conditions) {
      bytes += RowTest::bytes_per_query(condition, RowTest::kForManyRows);
    }
    return bytes;
  }

  bool empty() const { return conditions_.empty() && !exclusion_; }

  // The cheapest first.
  std::span<const RowTest> conditions() const { return conditions_; }

  double cycles_per_row() const {
    double cycles = 0;
    for (const RowTest& test : conditions_) cycles += test.cycles_per_row();
    return cycles;
  }

  // Padding aside.
  int64_t excluded_ids(int64_t query) const {
    if (!exclusion_) return 0;
    const Condition& exclusion = exclusion_->condition();
    const int64_t* ids = static_cast<const int64_t*>(exclusion.values) +
                         (exclusion.is_shared ? 0 : query * exclusion.width);
    return std::count_if(ids, ids + exclusion.width, [](int64_t id) { return id >= 0; });
  }

  // Takes rows or keys, as RowTest::keep does.
  template <class Entry>
  std::span<Entry> passing(int64_t query, std::span<Entry> entries) const {
    for (const RowTest& test : conditions_) entries = test.keep(query, entries);
    return exclusion_ ? exclusion_->keep(query, entries) : entries;
  }

 private:
  std::vector<RowTest> conditions_;
  std::optional<RowTest> exclusion_;
};

}  // namespace torchpq::TORCHPQ_SET
