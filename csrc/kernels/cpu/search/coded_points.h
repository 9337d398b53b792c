// Rows that are stored as product-quantization codes.
#pragma once

#include "kernels/cpu/search/from_codebook.h"
#include "kernels/cpu/search/rounded_codebook.h"
#include "kernels/pq_search.h"

namespace torchpq::TORCHPQ_SET {

class CodedPoints final : public RoundablePoints {
 public:
  explicit CodedPoints(const PqSearch& args);

  double cycles_per_row() const override;
  std::unique_ptr<Scorer> scorer() const override;

  Cycles rounding_cycles() const override;
  void prepare_rounding(const CpuContext& context) override;
  std::unique_ptr<Rounder> rounder(Width width) const override;

 private:
  const PqSearch& args_;
  FromCodebook<RoundedCodebook> narrow_;
  FromCodebook<RoundedCodebook> wide_;
};

}  // namespace torchpq::TORCHPQ_SET
