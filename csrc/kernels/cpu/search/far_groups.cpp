#include "kernels/cpu/search/far_groups.h"

#include <numeric>

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr float kLeastGain = 4;  // how many times finer the grids of the parts must be

}  // namespace

class FarGroups::PartRounder final : public Rounder {
 public:
  PartRounder(const FarGroups& groups, const ReadRows& read, Width width)
      : Rounder(0), groups_(groups), plain_(read, groups.dim_, width) {}

  Grid fill(Rows part, WordTile& tile) override {
    const int64_t first = part.data() - groups_.rows_.data();
    return plain_.fill(Rows(groups_.places_).subspan(first, part.size()), tile);
  }

 private:
  const FarGroups& groups_;
  PlainRounder<ReadRows> plain_;
};

bool FarGroups::are_in(Rows rows, float extent, float gain_by_widening) {
  constexpr size_t kLeastShare = 16;
  whole_extent_ = extent;
  read(rows);
  const float gain = gain_by_cutting(rows.size(), 1 + rows.size() / kLeastShare);
  if (parts_.size() > 1 && gain > kLeastGain) return true;
  // Without groups, as with heavy tails or a stray row, no query is spared much of the tile.
  return gain_by_cutting(rows.size(), 1) > kLeastGain * gain_by_widening;
}

// Where the rows are sorted by group, a tile may hold a single row of the next.
std::span<const Rows> FarGroups::part(Rows rows) {
  read(rows);
  if (!(gain_by_cutting(rows.size(), 1) > kLeastGain)) return {};
  std::ranges::transform(places_, rows_.begin(), [&](uint32_t place) { return rows[place]; });
  return parts_;
}

void FarGroups::read(Rows rows) {
  if (!read_) read_ = std::make_unique<ReadRows>(dim_, tile_rows_);
  for (int64_t i = 0; i < std::ssize(rows); ++i) scorer_.read(rows[i], read_->at(i));
}

float FarGroups::gain_by_cutting(size_t count, size_t fewest) {
  constexpr int kDepth = 2;  // Each part costs every query a fixed amount, so they are few.
  rows_.resize(count);
  places_.resize(count);
  std::iota(places_.begin(), places_.end(), 0);
  parts_.clear();
  return whole_extent_ / cut(places_, fewest, kDepth);
}

// Cuts across the widest channel, where over a quarter of its range is empty. Returns the largest
// extent of a part.
float FarGroups::cut(std::span<uint32_t> places, size_t fewest, int depth) {
  const auto row_at = [&](uint32_t place) -> const float* { return read_->at(place); };
  find_extremes(row_at, places, dim_, low_.data(), high_.data());
  int64_t widest = 0;
  for (int64_t i = 1; i < dim_; ++i) {
    if (high_[i] - low_[i] > high_[widest] - low_[widest]) widest = i;
  }
  const float range = high_[widest] - low_[widest];
  std::vector<std::pair<float, uint32_t>> placed;
  if (depth > 0) {
    for (const uint32_t place : places) placed.emplace_back(row_at(place)[widest], place);
    // Such a row is never returned, and on the wrong side it would stretch that part's grid.
    std::erase_if(placed, [](auto entry) { return std::isnan(entry.first); });
  }
  // Any such gap holds one of these points.
  for (const float share : {0.5F, 0.25F, 0.75F}) {
    const float point = low_[widest] + share * range;
    size_t below = 0;
    float before = -kInfinity;
    float after = kInfinity;
    for (const auto& [value, place] : placed) {
      below += value < point;
      before = greater(value < point ? value : before, before);
      after = lesser(value < point ? after : value, after);
    }
    if (below < fewest || below + fewest > placed.size() || !(after - before > range / 4)) continue;
    std::array<size_t, 2> next{below, 0};  // Each side stays in order.
    for (const auto& [value, place] : placed) places[next[value < point]++] = place;
    places = places.first(placed.size());
    const float first = cut(places.first(below), fewest, depth - 1);
    return std::max(first, cut(places.subspan(below), fewest, depth - 1));
  }
  parts_.push_back(Rows(rows_).subspan(places.data() - places_.data(), places.size()));
  return range / 2;
}

std::unique_ptr<Rounder> FarGroups::rounder(Width width) const {
  return std::make_unique<PartRounder>(*this, *read_, width);
}

}  // namespace torchpq::TORCHPQ_SET
