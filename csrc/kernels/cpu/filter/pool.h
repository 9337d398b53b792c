// Where few rows of each list pass, a query spends its time on going from list to list. So the rows
// that pass for some queries alike are pooled, and scanned for them as one flat list.
#pragma once

#include "kernels/cpu/filter/pooled_vectors.h"
#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {

class Pool {
 public:
  // One thread's working memory.
  struct Workspace {
    explicit Workspace(const Pool& pool) : vectors(pool.lists_), method(pool.flat_, vectors) {}

    PooledVectors vectors;
    ProductMethod method;
    std::unique_ptr<Scanner> scanner;  // made when it is first needed
  };

  // `needs` are how many rows must pass for each query of the batch.
  Pool(const Search& args, const Vectors& vectors, const ListedScan& listed, const ListOrder& order,
       Range batch, std::span<const int64_t> needs, Leaders& leaders);

  // These take what passes in all lists, in their order. The first reads no `passing.rows`.
  bool repays(const Workspace& workspace, const Passing& passing,
              std::span<const uint32_t> queries) const;

  // Gives the queries their results. Or gives up, as the estimates rule out too little, and returns
  // false with their leaders reset.
  bool run(const CpuContext& context, Workspace& workspace, const Passing& passing,
           std::span<const uint32_t> queries);

 private:
  double cycles_by_list(const Passing& passing, std::span<const uint32_t> queries) const;

  const ListedScan& listed_;
  std::span<const int64_t> needs_;
  Leaders& leaders_;
  VectorSearch by_list_;
  VectorSearch flat_;
  PooledLists lists_;
};

}  // namespace torchpq::TORCHPQ_SET
