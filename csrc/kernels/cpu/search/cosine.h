// From bounds on a row's inner product and on its squared length to a bound on its cosine.
// docs/cpu-kernels.md proves it.
#pragma once

#include "kernels/cpu/filter/chosen_rows.h"
#include "kernels/cpu/search/sieve.h"

namespace torchpq::TORCHPQ_SET {

// An estimate that no limit rules out.
constexpr float kLowestEstimate = -0x1p127F;

// At least one over the length of a row whose square, as its score sums it, is at least `square`.
// A square that is not zero lies between 2**-149 and 2**128. NaN says nothing.
inline F32 inverse_length(F32 square) {
  return greater(lesser((1 + 0x1p-20F) / square_root(square), splat(0x1p75F)), splat(0x1p-63F));
}

// At most the negated cosine of a row whose negated product is at least `cost`, which may be NaN.
// NaN only if `inverse` is.
inline F32 cosine_estimate(F32 cost, F32 inverse) {
  return greater(splat(kLowestEstimate), lesser(greater(cost, splat(-kInfinity)), F32{}) * inverse);
}

// Says that some quantity of each row is at least factor * estimate + offset.
class LowerBound {
 public:
  // The caller allows for the float32 rounding of the first term.
  LowerBound(double factor, double offset) {
    const bool is_tame = factor > 0x1p-100 && factor < 0x1p60 && std::abs(offset) < 0x1p100;
    if (!is_tame) return;
    factor_ = static_cast<float>(factor);
    offset_ = static_cast<float>(offset - std::abs(offset) * 0x1p-21 - 0x1p-120);
  }

  F32 operator()(F32 estimates) const {
    return multiply_add(estimates, splat(factor_), splat(offset_));
  }

 private:
  float factor_ = 0;
  float offset_ = kNan;
};

// The inverse lengths of a tile's rows, which all its queries share.
class TileLengths {
 public:
  // square_of(vector) is for inverse_length.
  template <class SquareOf>
  void set(int64_t rows, const SquareOf& square_of) {
    vectors_ = ceil_div(rows, kLanes);
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      inverses_[vector] = real_rows(inverse_length(square_of(vector)), vector, rows);
    }
  }

  void set(const TileLengths& all, const ChosenRows& chosen) {
    const int64_t rows = std::ssize(chosen.rows());
    vectors_ = ceil_div(rows, kLanes);
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      inverses_[vector] = real_rows(chosen.gather(all.inverses_.data(), vector), vector, rows);
    }
  }

  // Turns estimates that bound the negated product into ones of the negated cosine.
  void divide(Estimates& estimates, LowerBound cost) const {
    F32 least = splat(kInfinity);
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      estimates.of[vector] = cosine_estimate(cost(estimates.of[vector]), inverses_[vector]);
      least = lesser(estimates.of[vector], least);
    }
    estimates.least = least;
  }

 private:
  int64_t vectors_ = 0;
  std::array<F32, kTileRows / kLanes> inverses_;
};

}  // namespace torchpq::TORCHPQ_SET
