// Binary codes on the tensor cores.
#pragma once

#include "kernels/cuda/search/binary_codes.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

// The Rows of product_pass.cuh. A step is 256 bits and their complement, for queries too, so that
// the popcount of the AND counts the bits that agree.
struct BinaryRows {
  static constexpr int kStepBits = 256;

  BinaryCodes codes;

  template <int kAlignment>
  struct Decoder {
    const BinaryCodes& codes;

    __device__ uint4 fetch(int64_t row, int chunk) const {
      return codes.chunk<kAlignment>(row, chunk / 4 * 2 + chunk % 2);
    }

    __device__ static uint4 decode(uint4 bits, int chunk) {
      const uint32_t flip = chunk & 2 ? ~0u : 0;
      return {bits.x ^ flip, bits.y ^ flip, bits.z ^ flip, bits.w ^ flip};
    }
  };

  __device__ void open() { codes.open(); }
  __device__ void share_table(uint4*) {}
  __device__ void prefetch(int row) const { prefetch_line(codes.row(row)); }

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    with_alignment(codes.alignment(), [&](auto alignment) { body(Decoder<alignment>{codes}); });
  }
};

// The Bound of product_pass.cuh. Merit is the count of bits that agree, so nothing is rounded. A
// start is the count that is needed, and the terms, as signed bytes, take it off.
struct HammingBound {
  using Sum = int;
  static constexpr Operands kOperands = Operands::kBits, kTermOperands = Operands::kInt8;
  static constexpr int kNoMerit = -1;
  static constexpr uint32_t kHopelessStart = 4 * 127 * 128;  // above padded_bits

  uint32_t padded_bits;

  __device__ static float squares(uint4) { return 0; }

  // Weights of -1 and -128. The third word takes kHopelessStart off a row that is not real.
  __device__ static uint4 row_term(float, bool real, bool) {
    return {0x80ff, 0x80808080, real ? 0 : 0x80808080, 0};
  }

  __device__ static uint4 query_term(uint32_t start) {
    return {start % 128 | start / 128 % 4 << 8, start / 512 * 0x01010101, 0x7f7f7f7f, 0};
  }

  __device__ uint32_t start(float4, Grade threshold) const {
    return padded_bits - min(threshold, padded_bits);
  }

  __device__ Grade sample_grade(int merit) const { return padded_bits - merit; }
  __device__ static Grade threshold(float4, Grade sampled) { return sampled; }
};

}  // namespace torchpq::cuda
