// The rows that a scanner has in hand.
#pragma once

#include <array>
#include <numeric>

#include "kernels/cpu/search/driver.h"
#include "kernels/cpu/simd/transpose.h"

namespace torchpq::TORCHPQ_SET {

// Row numbers, ascending.
using Rows = std::span<const uint32_t>;

// Scanners work on this many rows at once, so a tile is padded to a multiple of it.
constexpr int64_t kBlockRows = kVectorBytes;

// The rows in a tile that stays in the L2 cache.
inline int64_t tile_rows_for(int64_t row_bytes) {
  constexpr int64_t kTileBytes = 384 << 10;
  return std::clamp(kTileBytes / row_bytes / kBlockRows * kBlockRows, kBlockRows, kTileRows);
}

// Calls body(rows) with the scan's unmasked rows, at most `limit` at a time.
template <class Body>
void for_each_tile(const Scan& scan, int64_t limit, const Body& body) {
  std::array<uint32_t, kTileRows> rows;
  // Tiles of even size, since each costs every query a fixed amount.
  limit = round_up(ceil_div(scan.rows.size(), ceil_div(scan.rows.size(), limit)), kBlockRows);
  for (int64_t row = scan.rows.begin; row < scan.rows.end;) {
    int64_t count = 0;
    if (scan.mask == nullptr && scan.step == 1) {
      count = std::min(limit, scan.rows.end - row);
      std::iota(rows.begin(), rows.begin() + count, static_cast<uint32_t>(row));
      row += count;
    } else {
      for (; row < scan.rows.end && count < limit; ++row) {
        rows[count] = static_cast<uint32_t>(row * scan.step);
        count += scan.mask == nullptr || scan.mask[rows[count]];
      }
    }
    if (count > 0) body(Rows(rows.data(), count));
  }
}

// Hands out blocks of byte rows that may be read in whole 16-byte parts.
class ByteBlocks {
 public:
  ByteBlocks(const uint8_t* data, int64_t rows, int64_t bytes)
      : data_(data), rows_(rows), bytes_(bytes), copy_(kBlockRows * bytes + kPartBytes) {
    std::fill_n(copy_.data(), kBlockRows * bytes + kPartBytes, 0);
  }

  // The first kBlockRows of `rows`, side by side. If there are fewer, the rest are arbitrary.
  const uint8_t* block(Rows rows) {
    rows = rows.first(std::min<size_t>(rows.size(), kBlockRows));
    const bool adjacent = rows.back() - rows.front() == rows.size() - 1;
    if (adjacent && (rows_ - rows.front() - kBlockRows) * bytes_ >= kPartBytes) {
      return data_ + rows.front() * bytes_;
    }
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      std::memcpy(&copy_[i * bytes_], data_ + rows[i] * bytes_, bytes_);
    }
    return copy_.data();
  }

 private:
  const uint8_t* data_;
  int64_t rows_;
  int64_t bytes_;
  Buffer<uint8_t> copy_;
};

}  // namespace torchpq::TORCHPQ_SET
