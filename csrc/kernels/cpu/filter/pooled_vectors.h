// The rows of all lists as those of one flat search: each is read with its centroid added, and is
// scored as in its own list.
#pragma once

#include <utility>

#include "kernels/cpu/filter/list_finder.h"
#include "kernels/cpu/filter/list_order.h"
#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

// What the threads of a batch share. Queries count from the batch's first.
struct PooledLists {
  const VectorSearch& search;
  const Vectors& vectors;
  RowMemory memory;
  const ListOrder& order;
  int64_t first_query;
  ListFinder list_of;
  std::vector<Key> last_keys;  // The rows of later lists score NaN for that query.
};

// For one thread.
class PooledVectors final : public RoundableVectors {
 public:
  explicit PooledVectors(const PooledLists& lists) : lists_(lists) {}

  double cycles_per_row() const override;
  std::unique_ptr<Scorer> scorer() const override;
  Cycles rounding_cycles() const override;
  std::unique_ptr<Rounder> rounder(Width width) const override;

  // How many rows its scorers have scored for a query since the last call.
  int64_t take_scored() { return std::exchange(scored_, 0); }

 private:
  const PooledLists& lists_;
  mutable int64_t scored_ = 0;
};

}  // namespace torchpq::TORCHPQ_SET
