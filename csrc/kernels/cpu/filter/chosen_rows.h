// The rows of a tile that meet one query's own conditions. Where they are few, a method estimates
// those alone, as a small tile of their own.
#pragma once

#include "kernels/cpu/search/tile.h"

namespace torchpq::TORCHPQ_SET {

class ChosenRows {
 public:
  // Nothing is chosen in a scan of fewer queries than `fewest`.
  void set_tile(const Scan& scan, Rows tile, const Leaders& leaders, int64_t fewest);

  // False if more than `most` rows pass, or if it would take long to tell.
  bool choose(int64_t query, int64_t most) { return words_ > 0 && test(query, most); }

  Rows rows() const { return std::span(rows_).first(count_); }

  // The place of each in the tile. Valid places follow, to the end of the last vector.
  Rows places() const { return std::span(places_).first(count_); }

  // Vector `vector` of the chosen rows' entries, from those of the whole tile, whose vectors lie
  // `stride` vectors apart. Arbitrary past the last row.
  template <class V>
  V gather(const V* all, int64_t vector, uint32_t stride = 1) const {
    const U32 places = load<U32>(&places_[vector * kLanes]);
    return gather_lanes(all, places + (places & ~uint32_t{kLanes - 1}) * (stride - 1));
  }

 private:
  static constexpr int64_t kMostWords = 256;

  bool test(int64_t query, int64_t most);

  const OwnTests* tests_ = nullptr;
  Rows tile_;
  int64_t first_word_ = 0;
  int64_t words_ = 0;
  int64_t count_ = 0;
  std::array<Word, kMostWords> in_tile_;
  std::array<uint32_t, kMostWords> rows_before_;  // each word's
  std::array<uint32_t, kTileRows + kLanes> rows_;
  std::array<uint32_t, kTileRows + kLanes> places_;
};

}  // namespace torchpq::TORCHPQ_SET
