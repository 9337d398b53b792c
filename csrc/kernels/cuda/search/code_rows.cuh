// Decodes product-quantization codes for the tensor cores, from a float16 copy of the codebook.
#pragma once

#include <tuple>

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/row_tile.cuh"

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

// The Rows of row_tile.cuh. The table is (pieces a row, 2^bits, piece).
class CodeRows {
 public:
  // Launches the kernel that makes the table: the codebook in the frame, as float16.
  CodeRows(CudaContext& context, const Codebook& book, const Codes& codes,
           const NarrowLayout& layout, const Frame& frame);

  __device__ void open() { codes_.open(); }
  __device__ void prefetch(int row) const {
    prefetch_line(codes_.data + int64_t{row} * codes_.bytes);
  }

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
      const int64_t start = int64_t{row} * rows.codes_.bytes;
      const int first = kPiece == 8 ? rows.by_pieces_.divide(chunk) : kPerChunk * chunk;
      if (!kBytes)
        return rows.codes_.words.window(8 * start + min(first, rows.count_ - 1) * rows.bits_);
      return __ldg(reinterpret_cast<const Bytes<kPerChunk>*>(rows.codes_.data + start +
                                                             min(first, rows.count_ - kPerChunk)));
    }

    __device__ uint4 decode(Packed packed, int chunk) const {
      const int bits = kBytes ? 8 : rows.bits_;
      union {
        uint4 whole;
        Gathered pieces[kPerChunk];
      } decoded;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) {
        const uint32_t entry =
            ((kPerChunk * chunk + i) << bits) + (packed >> i * bits & ((1 << bits) - 1));
        decoded.pieces[i] = __ldg(reinterpret_cast<const Gathered*>(rows.table_) + entry);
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
  __half* table_;
};

}  // namespace torchpq::cuda
