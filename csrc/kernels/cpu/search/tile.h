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

// Whether most rows between the first and the last are missing, so that fetching on from one would
// fetch the wrong ones.
inline bool are_scattered(Rows rows) { return rows.back() - rows.front() >= 2 * rows.size(); }

// Hands out the rows of a scan that pass for all its queries, at most `limit` at a time. No bound
// can rule out copies of the row that sets a bar, so where they abound the spare ones are left out.
class Tiles {
 public:
  Tiles(const Scan& scan, int64_t limit);

  // Empty after the last.
  Rows next();

 private:
  std::span<uint32_t> next_passing();
  Rows without_spare_copies(std::span<uint32_t> rows);
  void fetch(Rows rows) const;

  const Scan& scan_;
  int64_t limit_;
  int64_t next_;  // the first row not yet looked at
  int64_t held_ = 0;
  int64_t taken_ = 0;
  uint32_t original_ = 0;
  int64_t copies_ = 0;  // of `original_` so far, itself included
  std::array<uint32_t, kTileRows + kWordRows + kLanes> rows_;
};

template <class Body>
void for_each_tile(const Scan& scan, int64_t limit, const Body& body) {
  Tiles tiles(scan, limit);
  for (Rows rows = tiles.next(); !rows.empty(); rows = tiles.next()) body(rows);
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
    const int64_t count = std::min(std::ssize(rows), kBlockRows);
    const int64_t gaps = rows[count - 1] - rows.front() - (count - 1);
    if (gaps == 0 && (rows_ - rows.front() - kBlockRows) * bytes_ >= kPartBytes) {
      return data_ + rows.front() * bytes_;
    }
    gaps <= count / 8 ? copy_runs(rows.first(count)) : copy_scattered(rows, count);
    return copy_.data();
  }

 private:
  void copy_runs(Rows rows);
  void copy_scattered(Rows rows, int64_t count);

  const uint8_t* data_;
  int64_t rows_;
  int64_t bytes_;
  Buffer<uint8_t> copy_;
};

}  // namespace torchpq::TORCHPQ_SET
