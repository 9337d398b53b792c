// The rows that hold each value that some query of a batch asks for by `==` or `in`. One pass over
// the column finds them for all queries, where a Census makes a pass for each.
#pragma once

#include "kernels/cpu/filter/census.h"

namespace torchpq::TORCHPQ_SET {

class Postings {
 public:
  static constexpr double kCyclesPerRow = 15;

  static bool can_serve(const Condition& condition, int64_t rows);

  // A batch that reads every row anyway hardly feels one more pass over a column.
  static bool are_cheap_for(const Lists& lists, int64_t queries) {
    return queries * lists.nprobe >= lists.count;
  }

  static int64_t bytes_per_query(const Condition& condition);

  Postings(const CpuContext& context, const Census& census, const Condition& condition,
           int64_t queries);

  // Parts the queries into groups for which the same rows pass.
  std::vector<std::vector<uint32_t>> alike(std::span<const uint32_t> queries) const;

  // Lists all rows that pass for such a group, unless its values are so common that a census is
  // quicker. Returns whether it did.
  bool find(std::span<const uint32_t> group, Passing& passing) const;

  // Leaves to a scan the lists that a census would.
  void unlist_crowded(Passing& passing) const;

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
