// The bit stream of a row of codes. No byte beyond the row is touched.
#pragma once

#include <array>

#include "kernels/cpu/simd/vector.h"
#include "kernels/types.h"

namespace torchpq::TORCHPQ_SET {

// The stream from bit `first` on: at least 57 bits, or 60 from the middle of a byte, or all.
inline uint64_t bits_from(const uint8_t* row, uint64_t bytes, uint64_t first) {
  if (bytes >= 8) {
    const uint64_t byte = std::min(first / 8, bytes - 8);
    return load<uint64_t>(row + byte) >> (first - 8 * byte);
  }
  uint64_t all = 0;
  for (uint64_t byte = 0; byte < bytes; ++byte) all |= uint64_t{row[byte]} << 8 * byte;
  return all >> first;
}

// Calls body(i, sub, code) with the m codes of each rows[i], in order. The rows take turns, so that
// their sums overlap. `bits` is an integer or, for speed, a Constant.
template <size_t count, class Bits, class Body>
[[gnu::always_inline]] inline void for_each_code(std::array<const uint8_t*, count> rows, uint64_t m,
                                                 Bits bits, const Body& body) {
  constexpr int64_t kCodesPerLoad = 4;
  const uint64_t bytes = (m * bits + 7) / 8;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  uint64_t sub = 0;
  for (; sub + kCodesPerLoad <= m; sub += kCodesPerLoad) {
    unrolled<count>([&](auto i) {
      if constexpr (std::is_integral_v<Bits>) {
        uint64_t codes = bits_from(rows[i], bytes, sub * bits);
        unrolled<kCodesPerLoad>(
            [&](auto j) { body(i, sub + j, std::exchange(codes, codes >> bits) & mask); });
      } else {
        static_assert(8 % Bits::value == 0);
        const uint8_t* own = rows[i] + sub / kCodesPerLoad * (kCodesPerLoad * bits / 8);
        unrolled<kCodesPerLoad>(
            [&](auto j) { body(i, sub + j, own[j * bits / 8] >> j * bits % 8 & mask); });
      }
    });
  }
  for (; sub < m; ++sub) {
    unrolled<count>([&](auto i) { body(i, sub, bits_from(rows[i], bytes, sub * bits) & mask); });
  }
}

// The same for one row: calls body(sub, code).
template <class Bits, class Body>
[[gnu::always_inline]] inline void for_each_code(const uint8_t* row, uint64_t m, Bits bits,
                                                 const Body& body) {
  for_each_code(std::array{row}, m, bits,
                [&](auto /*i*/, uint64_t sub, uint64_t code) { body(sub, code); });
}

constexpr int64_t kRowsAtOnce = 4;

// Sums entry_of(sub, code) over each of kRowsAtOnce rows, in the order of the sub-quantizers. Past
// `end` the last row repeats.
template <class Sum, class Bits, class EntryOf>
[[gnu::flatten]] auto sum_entries(const uint8_t* codes, CodeFormat format, Bits bits, int64_t first,
                                  int64_t end, const EntryOf& entry_of) {
  std::array<const uint8_t*, kRowsAtOnce> rows;
  unrolled<kRowsAtOnce>(
      [&](auto i) { rows[i] = codes + std::min(first + i, end - 1) * format.bytes(); });
  std::array<Sum, kRowsAtOnce> sums{};
  for_each_code(rows, format.m, bits,
                [&](auto i, uint64_t sub, uint64_t code) { sums[i] += entry_of(sub, code); });
  return sums;
}

// Writes a row whose codes are code_of(0) to code_of(m - 1).
template <class CodeOf>
void write_codes(uint8_t* row, CodeFormat format, const CodeOf& code_of) {
  if (format.bits == 8) {
    for (int64_t sub = 0; sub < format.m; ++sub) row[sub] = static_cast<uint8_t>(code_of(sub));
    return;
  }
  uint64_t pending = 0;
  int pending_bits = 0;
  for (int64_t sub = 0; sub < format.m; ++sub) {
    pending |= static_cast<uint64_t>(code_of(sub)) << pending_bits;
    pending_bits += format.bits;
    if (pending_bits >= 32) {
      store(row, static_cast<uint32_t>(pending));
      row += 4;
      pending >>= 32;
      pending_bits -= 32;
    }
  }
  for (; pending_bits > 0; pending_bits -= 8, pending >>= 8) *row++ = static_cast<uint8_t>(pending);
}

}  // namespace torchpq::TORCHPQ_SET
