// Reads kLanes rows of scalar codes as words of four unsigned bytes, one row to a lane.
#pragma once

#include "kernels/cpu/search/tile.h"

namespace torchpq::TORCHPQ_SET {

constexpr int evens_then_odds(int i) { return i / 8 * 8 + i % 4 * 2 + i / 4 % 2; }

// A byte is an integer plus kZero. Of eight 4-bit integers, the even ones make one word and the odd
// ones the next. Rows are padded with zeros to whole 16-byte parts of their codes.
template <int bits>
class CodeWords {
 public:
  static constexpr int32_t kZero = 1 << (bits - 1);

  // The largest magnitude in a query that dot_int8 multiplies with such bytes.
  static constexpr float kQueryLevels = kHasDotInt8 || bits == 4 ? 127 : 64;

  explicit CodeWords(int64_t dim) : dim_(dim), stride_(CodeFormat{dim, bits}.bytes()) {
    for (int64_t i = 0; i < 4; ++i) {
      const int64_t used = std::clamp<int64_t>(dim % kPartValues * bits - 32 * i, 0, 32);
      last_masks_[i] = static_cast<int32_t>((int64_t{1} << used) - 1);
    }
  }

  int64_t padded_dim() const { return round_up(dim_, kPartValues); }

  // Puts a query's bytes in the order of the words.
  void arrange(uint8_t* bytes) const {
    for (int64_t i = 0; bits == 4 && i < padded_dim(); i += kVectorBytes) {
      store(bytes + i, shuffle<evens_then_odds>(load<U8>(bytes + i), U8{}));
    }
  }

  // Calls use(index, word, turn) for each word, and returns the sums of the squared integers.
  // `turn` alternates, so that two sums can overlap. Meanwhile fetches as many rows at `ahead`.
  template <class Use>
  [[gnu::always_inline]] I32 read(const uint8_t* rows, const uint8_t* ahead, const Use& use) const {
    std::array<I32, 2> squares{};
    const auto read_part = [&](int64_t part, auto is_last) __attribute__((always_inline)) {
      unrolled<kLanes * kPartBytes / kCacheLine>([&](auto line) {
        __builtin_prefetch(ahead + part * kLanes * kPartBytes + line * kCacheLine, 0, 2);
      });
      const auto stored =
          transpose<int32_t>(rows + part * kPartBytes, stride_, [](int64_t row) { return row; });
      unrolled<4>([&](auto i) {
        const I32 codes = is_last ? stored[i] & last_masks_[i] : stored[i];
        if constexpr (bits == 8) {
          // Only when negated does every magnitude fit a signed byte.
          const U8 sizes = lesser(std::bit_cast<U8>(codes), -std::bit_cast<U8>(codes));
          squares[i % 2] =
              dot_int8(squares[i % 2], std::bit_cast<I32>(sizes), std::bit_cast<I32>(-sizes));
          use(4 * part + i, codes ^ each_byte(0x80), Constant<i % 2>{});
        } else {
          unrolled<2>([&](auto odd) {
            const I32 word = ((odd ? codes >> 4 : codes) & each_byte(0x0f)) ^ each_byte(0x08);
            // (byte - 8)^2 = byte * (byte - 16) + 64
            squares[odd] = dot_int8(squares[odd], word, word | each_byte(0xf0));
            use(8 * part + 2 * i + odd, word, odd);
          });
        }
      });
    };
    const int64_t whole = dim_ / kPartValues;
    for (int64_t part = 0; part < whole; ++part) read_part(part, std::false_type{});
    if (dim_ % kPartValues != 0) read_part(whole, std::true_type{});
    const I32 total = squares[0] + squares[1];
    return bits == 8 ? -total : total + static_cast<int32_t>(64 * padded_dim());
  }

 private:
  static constexpr int64_t kPartValues = 8 * kPartBytes / bits;

  static I32 each_byte(uint8_t value) { return std::bit_cast<I32>(U8{} + value); }

  int64_t dim_;
  int64_t stride_;
  std::array<int32_t, 4> last_masks_;  // of the words of a last part that is not whole
};

}  // namespace torchpq::TORCHPQ_SET
