// Decodes product-quantization codes for the tensor cores, from a float16 copy of the codebook.
#pragma once

#include <tuple>

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

// Codes of 1, 2 or 4 bits are read a byte at a time, as indices into the product of their
// codebooks. Codewords are padded to a power of two or a multiple of 8, and the table to whole
// steps.
struct NarrowLayout {
  int merged;  // sub-quantizers to one code
  int bits;
  int count;  // of codes in a row
  Padding padding;

  NarrowLayout(const Codebook& book, const Codes& codes)
      : merged(8 % codes.bits == 0 ? 8 / codes.bits : 1),
        bits(codes.bits * merged),
        count(ceil_div(codes.m, merged)),
        padding(static_cast<int>(book.dim()), static_cast<int>(book.dsub) * merged,
                padded_width(codes, static_cast<int>(book.dsub) * merged)) {}

  // Halves to one gather.
  int piece() const { return std::min(padding.padded_width, 8); }
  int64_t table_bytes() const { return padding.steps() * kStepBytes << bits; }

  // Whether the codes of a chunk of such pieces are one aligned load.
  bool in_bytes(const Codes& codes, int piece) const {
    return bits == 8 && codes.bytes % (8 / piece) == 0 && aligned(codes.data, 8 / piece);
  }

 private:
  // Otherwise they must lie within 32 bits.
  int padded_width(const Codes& codes, int width) const {
    if (width == 1 && in_bytes(codes, 1)) return 1;
    return width <= 2 && bits <= 8 ? 2 : width <= 4 ? 4 : round_up(width, 8);
  }
};

// An unsigned type of this size.
template <int kBytes>
using Bytes =
    std::tuple_element_t<std::countr_zero<unsigned>(kBytes),
                         std::tuple<uint8_t, uint16_t, uint32_t, unsigned long long, uint4>>;

// The Rows of product_pass.cuh. The table is (pieces a row, 2^bits, piece).
class CodeRows {
 public:
  // Launches the kernel that makes the table: the codebook in the frame, as float16.
  CodeRows(CudaContext& context, const Codebook& book, const Codes& codes,
           const NarrowLayout& layout, const Frame& frame);

  __device__ void open() { codes_.open(); }
  __device__ void share_table(uint4* memory) {
    for (int i = threadIdx.x; i < table_chunks_; i += blockDim.x) memory[i] = table_[i];
    table_ = memory;
  }
  __device__ void prefetch(int row) const { prefetch_line(codes_.data + codes_.start_of(row)); }

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    if (piece_ == 1) return body(Decoder<1, true>{*this});
    if (in_bytes_) return with_piece<true>(body);
    with_piece<false>(body);
  }

 private:
  // kBytes: a chunk's codes are one aligned load.
  template <int kPiece, bool kBytes>
  struct Decoder {
    static constexpr int kPerChunk = 8 / kPiece;
    using Gathered = Bytes<2 * kPiece>;
    using Packed = Bytes<std::max(kPerChunk, 4)>;

    const CodeRows& rows;

    // Past the last code any will do: the table is zero there.
    __device__ Packed fetch(int row, int chunk) const {
      const int64_t start = rows.codes_.start_of(row);
      const int first = kPiece == 8 ? rows.by_pieces_.divide(chunk) : kPerChunk * chunk;
      if (!kBytes)
        return rows.codes_.words.window(8 * start + min(first, rows.count_ - 1) * rows.bits_);
      const uint32_t offset = min(first, rows.count_ - kPerChunk);
      return __ldg(reinterpret_cast<const Bytes<kPerChunk>*>(rows.codes_.data + offset + start));
    }

    __device__ uint4 decode(Packed packed, int chunk) const {
      const auto* table = reinterpret_cast<const Gathered*>(rows.table_);
      union {
        uint4 whole;
        Gathered pieces[kPerChunk];
      } decoded;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) {
        if constexpr (kBytes) {
          // One instruction puts the code in the low byte of its entry.
          const uint32_t entry =
              __byte_perm(packed >> i / 4 * 32, kPerChunk * chunk << 8, 0x7650 + i % 4);
          decoded.pieces[i] = (table + entry)[i << 8];
        } else {
          const uint32_t code = packed >> i * rows.bits_ & ((1 << rows.bits_) - 1);
          decoded.pieces[i] = table[((kPerChunk * chunk + i) << rows.bits_) + code];
        }
      }
      return decoded.whole;
    }
  };

  template <bool kBytes, class Body>
  __device__ void with_piece(const Body& body) const {
    if (piece_ == 2) return body(Decoder<2, kBytes>{*this});
    if (piece_ == 4) return body(Decoder<4, kBytes>{*this});
    body(Decoder<8, kBytes>{*this});
  }

  Codes codes_;
  int bits_;
  int count_;
  int piece_;
  Divider by_pieces_;
  bool in_bytes_;
  int table_chunks_;
  const uint4* table_;
};

}  // namespace torchpq::cuda
