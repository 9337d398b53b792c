// The rows that hold each value that some query of a batch asks for by `==` or `in`. One pass over
// the column finds them for all queries, where a Census makes a pass for each.
#pragma once

#include "kernels/cpu/filter/census.h"

namespace torchpq::TORCHPQ_SET {

class Postings {
 public:
  static constexpr double kCyclesPerRow = 15;

  static bool can_serve(const Condition& condition, int64_t rows);
  static int64_t bytes_per_query(const Condition& condition);

  Postings(const CpuContext& context, const Census& census, const Condition& condition,
           int64_t queries);

  // Fills `passing` as a census of all lists would, unless the query's values are so common that
  // the census is quicker. Returns whether it did.
  bool find(uint32_t query, Passing& passing) const;

 private:
  std::vector<uint32_t> entries_of(uint32_t query) const;

  const Census& census_;
  const Condition& condition_;
  SetShape shape_;
  Buffer<uint32_t> table_;
  std::vector<uint32_t> ends_;  // of each entry's postings, which follow those of the one before
  Buffer<Key> postings_;        // a list above a row
};

}  // namespace torchpq::TORCHPQ_SET
