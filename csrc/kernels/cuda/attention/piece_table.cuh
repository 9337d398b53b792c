// A head's codebook in shared memory, laid out so that the lanes of a warp do not collide.
//
// A piece is four channels in half precision, which is what a lane feeds to one product. The table
// has a row of 256 bytes for each code, so an address is the code and a column, side by side. Each
// of the row's 32 columns holds one piece, and a width of 64 has room for every piece twice.
//
// Lanes that hold different tokens would read the same column of different rows at once, which is
// the same bank. So each token has a turn, its number modulo 4, and takes piece j ^ turn at step j.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

constexpr int kPieceChannels = 4;
constexpr int kColumns = 32;
constexpr int kCodes = 256;
constexpr int kPieceTableBytes = kCodes * kColumns * sizeof(uint2);

// For keys, lane 4g + t reads a quarter of the pieces, from t * pieces / 4 on. The 16 lanes that
// load together have 4 values of t and 4 turns, so piece j of quarter t is in column 4t + j % 4 of
// half j / 4. At a width of 64 the second half is a copy.
constexpr int key_piece_in(int column, int pieces) {
  return pieces == 16 ? column % 16 : column % 16 / 4 * 8 + column / 16 * 4 + column % 4;
}

// For values it reads an eighth, from g * pieces / 8 on. At a width of 64 that is two pieces, too
// few for four turns, so half the lanes read a copy that lies in the other banks.
constexpr int value_piece_in(int column, int pieces) {
  return pieces == 16 && column >= 16 ? column % 16 ^ 8 : column;
}

// Where a codeword is two channels, the two words of a piece have codes of their own. Then all
// first words come first, so that a warp's 32 fill the banks.
constexpr int word_offset(int column, int word, int dsub) {
  return dsub == 2 ? 4 * column + 128 * word : 8 * column + 4 * word;
}

// The codes of up to four pieces of a token. Byte i of words[w] is that of word w of piece i.
struct PieceCodes {
  uint32_t words[2];
};

// The codes of kPieces neighbouring pieces, as they lie in memory.
template <int kPieces, int kDsub>
class CodeRun {
 public:
  static constexpr int kBytes = kPieces * kPieceChannels / kDsub;

  CodeRun() = default;

  __device__ explicit CodeRun(const uint8_t* codes) {
    if constexpr (kBytes == 1) {
      words_.values[0] = *codes;
    } else if constexpr (kBytes == 2) {
      words_.values[0] = *reinterpret_cast<const uint16_t*>(codes);
    } else {
      words_ = load_piece<kWords>(reinterpret_cast<const uint32_t*>(codes));
    }
  }

  // Of pieces 4 * quad to 4 * quad + 3.
  __device__ PieceCodes of_quad(int quad) const {
    const uint32_t* words = words_.values;
    if constexpr (kDsub == 2) {
      const uint32_t low = words[2 * quad], high = words[min(2 * quad + 1, kWords - 1)];
      return {__byte_perm(low, high, 0x6420), __byte_perm(low, high, 0x7531)};
    } else if constexpr (kDsub == 4) {
      return {words[quad]};
    } else {
      return {__byte_perm(words[0], 0, quad == 0 ? 0x1100 : 0x3322)};
    }
  }

 private:
  static constexpr int kWords = ceil_div(kBytes, 4);
  Piece<uint32_t, kWords> words_;
};

// The same value, which ptxas then keeps in its register rather than derive it again in a loop.
__device__ inline uint32_t settled(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_id());
}

// What a lane reads at one step: which of four pieces, and in which column.
template <int kDsub>
class PieceReader {
 public:
  PieceReader() = default;

  // The low half selects the bytes of code << 8 | offset, and the high half is that offset.
  __device__ PieceReader(int piece, int column)
      : selector_(settled(word_offset(column, 0, kDsub) << 16 | 0x7706 | piece << 4)) {}

  __device__ uint2 operator()(const uint8_t* table, PieceCodes codes) const {
    const auto at = [&](int word) {
      uint32_t offset;  // __byte_perm would mask the selector into a second register
      asm("prmt.b32 %0, %1, %2, %2;" : "=r"(offset) : "r"(codes.words[word]), "r"(selector_));
      return table + word_offset(0, word, kDsub) + offset;
    };
    if constexpr (kDsub > 2) return *reinterpret_cast<const uint2*>(at(0));
    return {*reinterpret_cast<const uint32_t*>(at(0)), *reinterpret_cast<const uint32_t*>(at(1))};
  }

 private:
  uint32_t selector_;
};

}  // namespace torchpq::cuda
