// The bit stream of a row of codes. No byte beyond the row is touched.
#pragma once

#include "kernels/cpu/simd/vector.h"
#include "kernels/types.h"

namespace torchpq::TORCHPQ_SET {

// `bits` is an integer or, for speed, a Constant.
template <class Bits>
uint32_t read_code(const uint8_t* row, uint64_t sub, Bits bits) {
  if (bits == 8) return row[sub];
  const uint64_t first = sub * bits;
  uint32_t window = row[first / 8];
  if (bits != 4) {
    // A code spans up to three bytes. Where it spans fewer, the last is read again and masked off.
    const uint64_t last = (first + bits - 1) / 8;
    window |= row[std::min(first / 8 + 1, last)] << 8 | row[last] << 16;
  }
  return window >> first % 8 & ((1U << bits) - 1);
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
