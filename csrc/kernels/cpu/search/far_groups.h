// For rows that lie in groups far from each other. A grid that held them all would round the rows
// of a group to nearly one point, so each group in a tile gets its own.
#pragma once

#include <vector>

#include "kernels/cpu/search/plain_rounder.h"

namespace torchpq::TORCHPQ_SET {

class FarGroups {
 public:
  FarGroups(const Scorer& scorer, int64_t dim, int64_t tile_rows)
      : scorer_(scorer), dim_(dim), tile_rows_(tile_rows), low_(dim), high_(dim) {}

  // Parting passes over each row several times.
  static bool repay_parting(const Scan& scan) { return scan.queries.size() >= 32; }

  // Whether the rows fall into groups whose grids would be much finer than one around a box of that
  // `extent`, which wider integers would make `gain_by_widening` times finer.
  bool are_in(Rows rows, float extent, float gain_by_widening);

  // The rows that can be returned, in one part or a few, each in order. Empty unless their grids
  // are much finer than the one that are_in() was last asked about.
  std::span<const Rows> part(Rows rows);

  // It takes only the latest parts, and fits a grid to each. It must not outlive this.
  std::unique_ptr<Rounder> rounder(Width width) const;

 private:
  class PartRounder;

  void read(Rows rows);
  float gain_by_cutting(size_t count, size_t fewest);
  float cut(std::span<uint32_t> places, size_t fewest, int depth);

  const Scorer& scorer_;
  int64_t dim_;
  int64_t tile_rows_;
  float whole_extent_ = 0;
  std::unique_ptr<ReadRows> read_;  // most searches never need it
  Buffer<float> low_;
  Buffer<float> high_;
  std::vector<uint32_t> places_;  // in read_, part by part
  std::vector<uint32_t> rows_;    // at those places
  std::vector<Rows> parts_;       // of rows_
};

}  // namespace torchpq::TORCHPQ_SET
