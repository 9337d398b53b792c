// Rows that are stored as product-quantization codes.
#pragma once

#include "kernels/cpu/search/grid.h"
#include "kernels/pq_search.h"

namespace torchpq::TORCHPQ_SET {

// A codebook rounded to a grid. Codes of 1, 2 or 4 bits are looked up a byte at a time, so for
// them an entry joins the codewords of several sub-quantizers.
struct RoundedCodebook {
  Grid grid;
  CodeFormat format;  // of the codes that name entries
  int64_t entry_bytes;
  Buffer<uint8_t> entries;  // (format.m, 2**format.bits, entry_bytes)
};

class CodedPoints final : public RoundablePoints {
 public:
  explicit CodedPoints(const PqSearch& args) : args_(args), box_(args.codebook.dim()) {}

  double cycles_per_row() const override;
  std::unique_ptr<Scorer> scorer() const override;

  Cycles rounding_cycles() const override;
  void prepare_rounding(const CpuContext& context) override;
  std::unique_ptr<Rounder> rounder(Width width) const override;

 private:
  const PqSearch& args_;
  Box box_;
  RoundedCodebook narrow_{};
  RoundedCodebook wide_{};
};

}  // namespace torchpq::TORCHPQ_SET
