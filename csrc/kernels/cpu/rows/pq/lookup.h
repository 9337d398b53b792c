// The method for few queries: it rules rows out by summing entries of a query's table, rounded down
// to bytes. docs/cpu-kernels.md proves the bound.
#pragma once

#include "kernels/cpu/rows/pq/from_codebook.h"
#include "kernels/cpu/search/exact.h"

namespace torchpq::TORCHPQ_SET {

struct TableSource;

class LookupMethod final : public Method {
 public:
  // `lists_per_table`: how many lists a thread is likely to scan with a table that it has built.
  LookupMethod(const VectorSearch& search, const Vectors& vectors, const PqCodes& stored,
               int64_t rows, int64_t lists_per_table);

  const char* name() const override { return "lookup"; }
  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

 private:
  void prepare(const CpuContext& context) override { source_.prepare(context); }

  const VectorSearch& search_;
  const Vectors& vectors_;
  const PqCodes& stored_;
  int64_t rows_;
  int64_t lists_per_table_;
  FromCodebook<TableSource> source_;
};

}  // namespace torchpq::TORCHPQ_SET
