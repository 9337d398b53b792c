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

  // Codes of 1, 2 or 4 bits are looked up a byte at a time, so for them an entry joins the
  // codewords of several sub-quantizers.
  static CodeFormat entry_format(CodeFormat format) {
    return 8 % format.bits == 0 ? CodeFormat{format.bytes(), 8} : format;
  }

  Entries entries() const { return {bytes_.data(), format_, entry_bytes_}; }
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
