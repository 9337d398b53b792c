// What a sample of one row in 2^shift says about a query's k-th best.
#pragma once

#include <cmath>

#include "kernels/cuda/search/plan.cuh"

namespace torchpq::cuda {

class Sampling {
 public:
  Sampling(int64_t k, int shift, double probed_rows)
      : stride_(std::ldexp(1.0, shift)),
        sampled_rows_(probed_rows / stride_),
        rank_(rank_for(k, 1 / stride_)) {}

  bool possible() const { return rank_ <= kMostRank; }

  // The place among the slots that becomes the threshold.
  int rank() const { return rank_; }
  int slots() const {
    return power_of_two(std::max(std::min(8 * rank_, 256), 4 * rank_), kWarp, kMostSlots);
  }

  // A query, on average. Groups of eight rows share a slot, and so hide some of the best.
  double candidates() const {
    const double used = std::min<double>(slots(), sampled_rows_ / 8);
    return stride_ * (rank_ < 0.9 * used ? -used * std::log1p(-rank_ / used) : sampled_rows_);
  }

  // Six deviations above the mean, and twice that for ties and near ties.
  double room() const { return 2 * (candidates() + stride_ * (6 * std::sqrt(rank_) + 8)) + 256; }

 private:
  static constexpr int kMostRank = kMostSlots / 2;

  // The threshold is too tight if `rank` of the best k - 1 rows land in the sample. That only costs
  // an exact scan, so take the smallest rank for which the binomial tail is negligible.
  static int rank_for(int64_t k, double share) {
    constexpr double kNegligible = 2e-6;
    const auto others = static_cast<double>(k - 1);
    if (others * share > kMostRank) return kMostRank + 1;
    if (share == 1) return static_cast<int>(k);
    // In units of 2^-1023, as the chance of none can be as small as 2^-2048.
    double exactly = std::exp2(1023 + others * std::log2(1 - share)), tail = 0x1p1023;
    int rank = 0;
    for (; rank < k && tail > kNegligible * 0x1p1023; ++rank) {
      tail -= exactly;
      exactly *= (others - rank) / (rank + 1) * share / (1 - share);
    }
    return rank;
  }

  double stride_;
  double sampled_rows_;
  int rank_;
};

}  // namespace torchpq::cuda
