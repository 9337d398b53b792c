// Counts the rows of a list that pass for each of some queries, and lists them where they are few.
#pragma once

#include "kernels/cpu/filter/listed_scan.h"

namespace torchpq::TORCHPQ_SET {

struct Census {
  // These many queries test a stretch of a column while it is in the L1 cache.
  static constexpr int64_t kMostQueries = 32;

  // Adds the list to `passing`, which has an entry for each of `queries`.
  void add(int64_t list, std::span<const uint32_t> queries, std::span<Passing> passing) const;

  const Lists& lists;
  const SharedRows& shared;
  const OwnTests& own;
  const ListedScan& listed;
  bool must_count;  // If not, the count of a part that is not listed may fall short.
};

}  // namespace torchpq::TORCHPQ_SET
