// Weighs the rows that a scanner scores in vain against what finer estimates would have cost.
#pragma once

#include <algorithm>

namespace torchpq::TORCHPQ_SET {

class Patience {
 public:
  // Both are in cycles. Once it has run out, it starts afresh.
  bool runs_out(double wasted, double saved) {
    constexpr double kMostLoss = 5e5;  // which every thread of a search pays
    constexpr double kMostCredit = 8e6;
    loss_ = std::max(loss_ + wasted - saved, -kMostCredit);
    if (loss_ <= kMostLoss) return false;
    loss_ = 0;
    return true;
  }

 private:
  double loss_ = 0;
};

}  // namespace torchpq::TORCHPQ_SET
