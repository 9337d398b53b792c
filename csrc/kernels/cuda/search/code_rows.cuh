// Decodes product-quantization codes for the tensor cores, from a float16 copy of the codebook.
#pragma once

#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/product_scan.cuh"

namespace torchpq::cuda {

// Codes of 1, 2 or 4 bits are read a byte at a time, as indices into the product of their
// codebooks. Codewords are padded to 2 or 4 halves or a multiple of 8, and the table to whole
// steps.
struct NarrowLayout {
  int merged;  // sub-quantizers to one code
  int bits;
  int codes;  // in a row
  Padding padding;

  NarrowLayout(const Codebook& book, CodeFormat format)
      : merged(8 % format.bits == 0 ? 8 / format.bits : 1),
        bits(format.bits * merged),
        codes(ceil_div(static_cast<int>(format.m), merged)),
        padding(static_cast<int>(book.dim()), static_cast<int>(book.dsub) * merged,
                padded_width(static_cast<int>(book.dsub) * merged, bits)) {}

  // Halves to one gather.
  int piece() const { return std::min(padding.padded_width, 8); }
  int64_t table_bytes() const { return padding.steps() * kStepBytes << bits; }

 private:
  // The codes of one chunk must lie within 32 bits.
  static int padded_width(int width, int bits) {
    return width <= 2 && bits <= 8 ? 2 : width <= 4 ? 4 : round_up(width, 8);
  }
};

// The codebook in the frame, as float16 in that layout.
const __half* narrow_codebook(CudaContext& context, const Codebook& book,
                              const NarrowLayout& layout, const Frame& frame);

// Launches the product scan that suits the codes.
void scan_code_products(CudaContext& context, const ProductScan& scan, const Codes& codes,
                        const NarrowLayout& layout, const __half* table, const FloatBound& bound);

}  // namespace torchpq::cuda
