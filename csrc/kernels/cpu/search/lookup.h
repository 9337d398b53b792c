// The method for few queries: it rules rows out by summing entries of a query's table, rounded down
// to bytes. docs/cpu-kernels.md proves the bound.
#pragma once

#include "kernels/cpu/search/exact.h"
#include "kernels/cpu/tables.h"
#include "kernels/pq_search.h"

namespace torchpq::TORCHPQ_SET {

class LookupMethod final : public Method {
 public:
  LookupMethod(const VectorSearch& search, const PqSearch& args) : search_(search), args_(args) {}

  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

 private:
  void prepare(const CpuContext& context) override;

  const VectorSearch& search_;
  const PqSearch& args_;
  CodewordLanes codewords_;
  Buffer<float> reach_;  // for ip: the largest magnitude in each dimension
};

}  // namespace torchpq::TORCHPQ_SET
