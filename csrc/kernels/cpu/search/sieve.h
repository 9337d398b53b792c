// Picks out of a tile the rows whose estimates leave them a chance.
#pragma once

#include "kernels/cpu/search/tile.h"

namespace torchpq::TORCHPQ_SET {

// What a cheap pass made of one query and each row of a tile. Lower is better.
struct Estimates {
  F32 least;                               // lane by lane
  std::array<F32, kTileRows / kLanes> of;  // finite, then NaN to the end of the last block

  float at(uint32_t place) const { return of[place / kLanes][place % kLanes]; }
};

// Vector `vector` of something that a tile of `rows` rows has, made NaN past the last.
inline F32 real_rows(F32 values, int64_t vector, int64_t rows) {
  const auto left = static_cast<int32_t>(rows - vector * kLanes);
  return std::bit_cast<I32>(lane_numbers()) < left ? values : splat(kNan);
}

// The estimate up to which rows are worth scoring first: `limit` itself if that admits few, or
// else one that admits a little over k.
float first_cut(const Estimates& estimates, int64_t rows, int64_t k, float limit);

// Writes the places of the estimates in (low, high] and returns how many. Needs a spare vector.
int64_t collect(const Estimates& estimates, int64_t rows, float low, float high, uint32_t* places);

// Calls settle(places) until every row with an estimate of at most limit() has been in it. Settling
// rows lowers the limit, so the most promising go first.
template <class Limit, class Settle>
void sieve(const Estimates& estimates, int64_t rows, const Leaders& leaders, const Limit& limit,
           const Settle& settle) {
  float high = limit();
  if (at_most(estimates.least, splat(high)) == 0) return;
  std::array<uint32_t, kTileRows + kLanes> places;
  // Where rows may yet fail a test, it takes more than k to bring the limit down.
  int64_t wanted = leaders.only_count() ? kTileRows : leaders.k();
  float low = -kInfinity;
  while (low < high) {
    const float cut = wanted >= kTileRows ? high : first_cut(estimates, rows, wanted, high);
    settle(std::span(places.data(), collect(estimates, rows, low, cut, places.data())));
    if (cut == high) return;
    low = std::max(low, cut);
    high = limit();
    wanted = leaders.is_picky() ? 4 * wanted : kTileRows;
  }
}

}  // namespace torchpq::TORCHPQ_SET
