// A query's table of costs, rounded down to bytes.
#pragma once

#include "kernels/cpu/search/cosine.h"
#include "kernels/cpu/tables.h"

namespace torchpq::TORCHPQ_SET {

// A query's cost for each codeword, less the least of its sub-quantizer, in bytes.
class ByteTable {
 public:
  ByteTable(const Codebook& book, const CodewordLanes& codewords)
      : book_(book),
        codewords_(codewords),
        costs_(book.m * codewords.vectors()),
        least_(book.m),
        bytes_(book.m * stride()) {}

  int64_t stride() const { return codewords_.vectors() * kLanes; }
  const uint8_t* bytes() const { return bytes_.data(); }

  [[gnu::flatten]] void set(Metric metric, const float* query) {
    const float sign = metric == Metric::kL2 ? 1 : -1;
    F32 spreads{};
    floor_ = 0;
    for (int64_t sub = 0; sub < book_.m; ++sub) {
      F32* costs = &costs_[sub * codewords_.vectors()];
      F32 low = splat(kInfinity);
      F32 high = splat(-kInfinity);
      codewords_.score(metric, sub, query + sub * book_.dsub, [&](int64_t vector, F32 scores) {
        costs[vector] = scores * sign;
        low = lesser(scores * sign, low);
        high = greater(scores * sign, high);
      });
      least_[sub] = reduce(low, lesser);
      floor_ += least_[sub];
      spreads = greater(high - least_[sub], spreads);
    }
    spread_ = reduce(spreads, greater);
    span_ = kNan;
  }

  // Whether any row at all can cost at most `ceiling`.
  bool admits(double ceiling) const { return !(ceiling < floor_); }

  // Makes the bytes tell apart the costs that matter under `ceiling`, unless they still do. A cost
  // beyond their span rules a row out by itself.
  void focus(double ceiling) {
    const auto span =
        static_cast<float>(std::clamp(lesser(ceiling - floor_, spread_), 0x1p-100, 0x1p127));
    if (span > 0.7F * span_ && span <= span_) return;
    span_ = span;
    scale_ = 254 / span;
    const int64_t vectors = codewords_.vectors();
    const F32* costs = costs_.data();
    uint8_t* to = bytes_.data();
    const F32 scale = splat(scale_);
    for (int64_t sub = 0; sub < book_.m; ++sub) {
      const F32 least = splat(least_[sub]);
      for (int64_t vector = 0; vector < vectors; ++vector, to += kLanes) {
        const I32 levels = to_int(lesser((*costs++ - least) * scale, splat(255.0F)));
        store(to, to_bytes(levels));
      }
    }
  }

  // The largest sum of bytes of a row that costs at most `ceiling`.
  double limit(double ceiling) const { return (ceiling - floor_) * scale_ * (1 + 0x1p-21); }

  // From a row's sum of bytes to its sum of costs, times `shrinkage` and less `allowance`.
  LowerBound cost(double shrinkage, double allowance) const {
    return {shrinkage * (1 - 0x1p-20) / scale_, shrinkage * floor_ - allowance};
  }

 private:
  const Codebook& book_;
  const CodewordLanes& codewords_;
  Buffer<F32> costs_;      // (m, vectors)
  Buffer<float> least_;    // (m)
  Buffer<uint8_t> bytes_;  // (m, stride)
  double floor_ = 0;       // the sum of least_
  double spread_ = 0;      // the most that a cost exceeds its least
  float span_ = kNan;
  float scale_ = 0;
};

}  // namespace torchpq::TORCHPQ_SET
