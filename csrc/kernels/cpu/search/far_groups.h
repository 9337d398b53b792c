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

class FarGroups {
 public:
  FarGroups(const Scorer& scorer, int64_t dim)
      : row_at_{scorer, Buffer<float>(dim)}, dim_(dim), low_(dim), high_(dim) {}

  // All the rows, in one ascending part or a few. Empty unless their grids would be much finer than
  // one around a box of that `extent`.
  std::span<const Rows> part(Rows rows, float extent);

  // It fits a grid to each part, and must not outlive this.
  std::unique_ptr<Rounder> rounder(Width width) const;

 private:
  float cut(std::span<uint32_t> rows, size_t fewest, int depth);

  RowsOfScorer row_at_;
  int64_t dim_;
  Buffer<float> low_;
  Buffer<float> high_;
  std::vector<uint32_t> rows_;
  std::vector<Rows> parts_;
};

}  // namespace torchpq::TORCHPQ_SET
