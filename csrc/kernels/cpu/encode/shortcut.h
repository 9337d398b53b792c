// Finds the nearest codeword by an int16 product, where the runner-up is so far behind that no
// rounding can matter. docs/cpu-kernels.md proves the margin.
#pragma once

#include <vector>

#include "kernels/cpu/encode/nearest.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

class Shortcut {
 public:
  static constexpr int64_t kMaxDsub = 256;

  // Whether it is faster than exact distances for so many rows.
  static bool pays(const Codebook& book, int64_t rows);

  Shortcut(const CpuContext& context, const Codebook& book);

  // Labels kRowVectors vectors of rows, and tells in which lanes of each the label is in doubt.
  void nearest(int64_t sub, Columns x, I32* labels, LaneSet* doubtful) const;

 private:
  // How one sub-quantizer was rounded.
  struct Grid {
    float scale;
    float error;  // the furthest that a codeword moved; NaN if they cannot be rounded
  };

  Grid round_codewords(int64_t sub);

  Codebook book_;
  int64_t pairs_;  // of int16 values in a codeword
  std::vector<Grid> grids_;
  std::vector<float> centres_;  // (m, dsub)
  Buffer<int32_t> words_;       // (m, ksub, 1 + pairs): a starting sum, then the negated codeword
};

}  // namespace torchpq::TORCHPQ_SET
