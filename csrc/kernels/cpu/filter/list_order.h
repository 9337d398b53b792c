// The order in which a query that widens takes the lists: by the scores of their centroids, with
// ties to the lower list and NaN last. The scores have the bits of a search among the centroids.
#pragma once

#include "kernels/cpu/filter/listed_scan.h"

namespace torchpq::TORCHPQ_SET {

class ListOrder {
 public:
  // The other calls count queries from `first_query`.
  ListOrder(const Search& args, int64_t dim, int64_t first_query)
      : queries_(static_cast<const float*>(args.queries) + first_query * dim),
        centroids_(args.filter.centroids),
        dim_(dim),
        metric_(args.metric == Metric::kL2 ? Metric::kL2 : Metric::kIp) {}

  Metric metric() const { return metric_; }
  const float* vector_of(uint32_t query) const { return queries_ + query * dim_; }

  // A cost above the list.
  Key key_of(uint32_t query, int64_t list) const;

  // These two take parts that are in the order of their lists. The first keeps the shortest run of
  // the best in which `need` rows pass.
  void keep_best(uint32_t query, int64_t need, Passing& passing) const;

  // The second sets, for up to kMostQueries queries, the key that ends their run. `needs` and
  // `keys` are indexed by query.
  static constexpr int64_t kMostQueries = 8;
  void find_last_keys(std::span<const uint32_t> queries, std::span<const int64_t> needs,
                      const Passing& passing, std::span<Key> keys) const;

 private:
  uint32_t cost_of(float score) const;

  const float* queries_;
  const float* centroids_;
  int64_t dim_;
  Metric metric_;
};

}  // namespace torchpq::TORCHPQ_SET
