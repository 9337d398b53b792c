// The search of any rows that can be read as floats with no table. with_rows(stored, body) must
// call body(row_at), where row_at(row) is something that load_floats takes.
#pragma once

#include "kernels/cpu/search/plain_rounder.h"
#include "kernels/cpu/search/plain_scorer.h"
#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {

template <class Stored>
class PlainVectors final : public RoundableVectors {
 public:
  PlainVectors(const Stored& stored, int64_t dim) : stored_(stored), dim_(dim) {}

  double cycles_per_row() const override { return static_cast<double>(dim_) / 8; }

  std::unique_ptr<Scorer> scorer() const override {
    return std::make_unique<PlainScorer<Stored>>(stored_, dim_);
  }

  Cycles rounding_cycles() const override { return plain_rounding_cycles(dim_, cycles_per_row()); }

  std::unique_ptr<Rounder> rounder(Width width) const override {
    return std::make_unique<PlainRounder<Stored>>(stored_, dim_, width);
  }

 private:
  const Stored& stored_;
  int64_t dim_;
};

template <class Stored>
void search_plainly(const CpuContext& context, const Search& args, const VectorSearch& search,
                    const Stored& stored, RowMemory memory) {
  PlainVectors<Stored> vectors(stored, search.dim);
  ExactMethod exact(search, vectors);
  ProductMethod product(search, vectors);
  drive(context, args, memory, std::array<Method*, 2>{&exact, &product}, &vectors);
}

}  // namespace torchpq::TORCHPQ_SET
