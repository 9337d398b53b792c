// Codewords so far from the rest, as after a fit on a missing-value marker, that a grid which held
// them would round all others to one point. The grid leaves them out, and their rows are scored.
#pragma once

#include <vector>

#include "kernels/cpu/search/tile.h"

namespace torchpq::TORCHPQ_SET {

class Strays {
 public:
  Strays(const CpuContext& context, const PqCodes& stored);

  bool empty() const { return subs_.empty(); }
  bool in_row(uint32_t row) const;

  // The codebook with an ordinary codeword in the place of each stray.
  Codebook tamed() const;

 private:
  const PqCodes& stored_;
  std::vector<int64_t> subs_;   // the sub-quantizers that have any
  std::vector<bool> is_stray_;  // (m, ksub)
  std::vector<float> tamed_;
};

}  // namespace torchpq::TORCHPQ_SET
