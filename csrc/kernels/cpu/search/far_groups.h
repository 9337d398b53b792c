// For rows that lie in groups far from each other. A grid that held them all would round the rows
// of a group to nearly one point, so each group in a tile gets its own.
#pragma once

#include <vector>

#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

// The rows of any kind as floats. Each is valid until the next is read.
struct RowsOfScorer {
  const float* operator()(uint32_t row) const {
    scorer.read(row, values.data());
    return values.data();
  }

  const Scorer& scorer;
  Buffer<float> values;
};

template <class Body>
void with_rows(const RowsOfScorer& row_at, const Body& body) {
  body(row_at);
}

class FarGroups {
 public:
  FarGroups(const Scorer& scorer, int64_t dim)
      : row_at_{scorer, Buffer<float>(dim)}, dim_(dim), low_(dim), high_(dim) {}

  // Parting reads each row several times over.
  static bool repay_parting(const Scan& scan) { return scan.queries.size() >= 32; }

  // Whether the rows fall into groups whose grids would be much finer than one around a box of that
  // `extent`, which wider integers would make `gain_by_widening` times finer.
  bool are_in(Rows rows, float extent, float gain_by_widening);

  // The rows that can be returned, in one part or a few, each in order. Empty unless their grids
  // are much finer than the one that are_in() was last asked about.
  std::span<const Rows> part(Rows rows);

  // It fits a grid to each part, and must not outlive this.
  std::unique_ptr<Rounder> rounder(Width width) const;

 private:
  float gain_by_cutting(Rows rows, size_t fewest);
  float cut(std::span<uint32_t> rows, size_t fewest, int depth);

  RowsOfScorer row_at_;
  int64_t dim_;
  float whole_extent_ = 0;
  Buffer<float> low_;
  Buffer<float> high_;
  std::vector<uint32_t> rows_;
  std::vector<Rows> parts_;
};

}  // namespace torchpq::TORCHPQ_SET
