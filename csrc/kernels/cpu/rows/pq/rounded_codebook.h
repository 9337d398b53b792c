// A codebook rounded to a grid, so that decoding a row gives its integers.
#pragma once

#include "kernels/cpu/decoder.h"
#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

// The box around all rows that a codebook can decode to.
Box box_around(const CpuContext& context, const Codebook& book);

class RoundedCodebook {
 public:
  RoundedCodebook(const CpuContext& context, const Codebook& book, CodeFormat format, Width width);

  // Of building one: how many values it holds, and the time `once` and `per_row`.
  static int64_t values(const Codebook& book, CodeFormat format);
  static Cycles cycles(const Codebook& book, CodeFormat format);

  // It turns a row of codes into row_bytes() of integers.
  Decoder decoder() const { return Decoder({bytes_.data(), format_, entry_bytes_}); }
  int64_t row_bytes() const { return format_.m * entry_bytes_; }
  Grid grid() const { return {&box_, scale_, error_}; }

 private:
  template <class Int>
  void fill(const CpuContext& context, const Codebook& book, int code_bits);

  Box box_;
  float levels_;
  float scale_;
  float error_ = 0;
  CodeFormat format_;  // of the codes that name entries
  int64_t entry_bytes_;
  Buffer<uint8_t> bytes_;
};

}  // namespace torchpq::TORCHPQ_SET
