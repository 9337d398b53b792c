// The method for many queries: it rounds a tile of rows to integers once, and rules rows out by an
// integer product with each query. docs/cpu-kernels.md proves the bound.
#pragma once

#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

class ProductMethod final : public Method {
 public:
  ProductMethod(const VectorSearch& search, RoundableVectors& vectors)
      : search_(search), vectors_(vectors) {}

  const char* name() const override { return "product"; }
  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

 private:
  void prepare(const CpuContext& context) override { vectors_.prepare_rounding(context); }

  const VectorSearch& search_;
  RoundableVectors& vectors_;
};

}  // namespace torchpq::TORCHPQ_SET
