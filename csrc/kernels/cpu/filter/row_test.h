// One condition, ready to test rows for a batch of queries.
#pragma once

#include <span>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/filter/value_set.h"
#include "kernels/cpu/search/keys.h"
#include "kernels/cpu/threads.h"
#include "kernels/filter.h"

namespace torchpq::TORCHPQ_SET {

// Bit i of word w speaks of row w * kWordRows + i.
using Word = uint64_t;
constexpr int64_t kWordRows = 64;

// Calls body(column, values) with their type.
template <class Body>
void with_field_type(const Condition& condition, const Body& body) {
  if (condition.is_float) {
    body(static_cast<const float*>(condition.column), static_cast<const float*>(condition.values));
  } else {
    body(static_cast<const int64_t*>(condition.column),
         static_cast<const int64_t*>(condition.values));
  }
}

class RowTest {
 public:
  // Fewer buckets make a long set quicker to build, and more make it quicker to ask.
  enum Buckets : uint8_t { kForFewRows = 1, kForManyRows = 4 };

  // `queries` are rows of the condition's values. The other calls count from the first of them.
  RowTest(const CpuContext& context, const Condition& condition, int64_t rows, Range queries,
          Buckets buckets);

  static int64_t bytes_per_query(const Condition& condition, Buckets buckets);

  // Its values start at the first query's.
  const Condition& condition() const { return condition_; }
  double cycles_per_row() const;

  // Clears the bits of the rows that fail.
  void narrow(int64_t query, int64_t first_word, std::span<Word> words) const;

  // Moves the rows that pass to the front, in order, and returns them.
  std::span<uint32_t> keep(int64_t query, std::span<uint32_t> rows) const;
  std::span<Key> keep(int64_t query, std::span<Key> keys) const;

 private:
  template <class Body>
  void with_predicate(int64_t query, const Body& body) const;

  template <class Entry>
  std::span<Entry> keep_entries(int64_t query, std::span<Entry> entries) const;

  Condition condition_;
  int64_t rows_;
  SetShape shape_;
  Buffer<uint32_t> tables_;  // (queries, shape.words()), for a long set
};

}  // namespace torchpq::TORCHPQ_SET
