// e**x, for the weights of a softmax.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {

// For x <= 0, to within two roundings. What would be subnormal is 0, and NaN stays NaN.
inline F32 exponential(F32 x) {
  constexpr float kLog2E = 0x1.715476p0F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short, so that its products with `whole` are exact
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  constexpr float kLeast = -87;

  // e**x = 2**whole * e**rest, where |rest| <= ln(2) / 2 needs eight terms of the series.
  const F32 whole = round_within(x * kLog2E, 126);
  const F32 rest = multiply_add(whole, splat(-kLn2Low), multiply_add(whole, splat(-kLn2High), x));
  F32 series = splat(1.F / 5040);
  for (const float factorial : {720.F, 120.F, 24.F, 6.F, 2.F, 1.F, 1.F}) {
    series = multiply_add(series, rest, splat(1 / factorial));
  }
  return x < kLeast ? F32{} : series * std::bit_cast<F32>((to_int(whole) + 127) << 23);
}

}  // namespace torchpq::TORCHPQ_SET
