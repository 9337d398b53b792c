#include "kernels/cpu/search/sieve.h"

namespace torchpq::TORCHPQ_SET {
namespace {

std::span<const F32> vectors_of(const Estimates& estimates, int64_t rows) {
  return std::span(estimates.of).first(ceil_div(rows, kLanes));
}

int64_t count_up_to(std::span<const F32> vectors, float limit) {
  I32 counts{};
  for (const F32 values : vectors) counts -= values <= limit;
  return reduce(counts, plus);
}

}  // namespace

float first_cut(const Estimates& estimates, int64_t rows, int64_t k, float limit) {
  float low = reduce(estimates.least, lesser);
  if (k == 1) return low;
  const std::span<const F32> vectors = vectors_of(estimates, rows);
  const bool few_lanes =
      std::popcount(at_most(estimates.least, splat(limit))) < std::min(k, kLanes);
  if (few_lanes || rows <= 2 * k || count_up_to(vectors, limit) <= 2 * k) return limit;

  if (count_up_to(vectors, low) >= k) return low;  // a mass of ties, which no halving would part

  F32 most = splat(low);
  for (const F32 values : vectors) most = greater(values <= limit ? values : splat(low), most);
  float high = reduce(most, greater);
  constexpr int kMaxHalvings = 10;
  for (int halving = 0; halving < kMaxHalvings; ++halving) {
    const float middle = low / 2 + high / 2;
    const int64_t count = count_up_to(vectors, middle);
    (count < k ? low : high) = middle;
    if (count >= k && count <= k + k / 4 + 2) break;
  }
  return high;
}

int64_t collect(const Estimates& estimates, int64_t rows, float low, float high, uint32_t* places) {
  // Mostly few rows pass, so a quick look first notes the stretches that hold any.
  constexpr int64_t kStretch = kBlockRows / kLanes;
  static_assert(kTileRows / kBlockRows <= 64);
  uint64_t stretches = 0;
  for (int64_t i = 0; i < ceil_div(rows, kBlockRows); ++i) {
    F32 least = splat(kInfinity);
    unrolled<kStretch>([&](auto v) { least = lesser(estimates.of[i * kStretch + v], least); });
    stretches |= uint64_t{at_most(least, splat(high)) != 0} << i;
  }
  uint32_t* end = places;
  for (; stretches != 0; stretches &= stretches - 1) {
    unrolled<kStretch>([&](auto v) {
      const uint32_t vector = std::countr_zero(stretches) * kStretch + v;
      const F32 values = estimates.of[vector];
      end = append_lanes(end, lane_numbers() + vector * uint32_t{kLanes},
                         at_most(values, splat(high)) & ~at_most(values, splat(low)));
    });
  }
  return end - places;
}

}  // namespace torchpq::TORCHPQ_SET
