#include "kernels/cpu/search/far_groups.h"

#include "kernels/cpu/search/plain_rounder.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr float kLeastGain = 4;  // how many times finer the grids of the parts must be

}  // namespace

bool FarGroups::are_in(Rows rows, float extent, float gain_by_widening) {
  // A few outlying rows are no group.
  constexpr size_t kLeastShare = 16;
  whole_extent_ = extent;
  const float gain = gain_by_cutting(rows, 1 + rows.size() / kLeastShare);
  // Rows without a gap, as of heavy-tailed data, spare no query a part, so widening is cheaper.
  return gain > kLeastGain * (parts_.size() > 1 ? 1 : gain_by_widening);
}

// Where the rows are sorted by group, a tile may hold a single row of the next.
std::span<const Rows> FarGroups::part(Rows rows) {
  if (gain_by_cutting(rows, 1) > kLeastGain) return parts_;
  return {};
}

float FarGroups::gain_by_cutting(Rows rows, size_t fewest) {
  constexpr int kDepth = 2;  // Each part costs every query a fixed amount, so they are few.
  rows_.assign(rows.begin(), rows.end());
  parts_.clear();
  return whole_extent_ / cut(rows_, fewest, kDepth);
}

// Cuts across the widest channel, where over a quarter of its range is empty. Returns the largest
// extent of a part.
float FarGroups::cut(std::span<uint32_t> rows, size_t fewest, int depth) {
  find_extremes(row_at_, rows, dim_, low_.data(), high_.data());
  int64_t widest = 0;
  for (int64_t i = 1; i < dim_; ++i) {
    if (high_[i] - low_[i] > high_[widest] - low_[widest]) widest = i;
  }
  const float range = high_[widest] - low_[widest];
  std::vector<std::pair<float, uint32_t>> placed;
  if (depth > 0) {
    for (const uint32_t row : rows) placed.emplace_back(row_at_(row)[widest], row);
    // Such a row is never returned, and on the wrong side it would stretch that part's grid.
    std::erase_if(placed, [](auto entry) { return std::isnan(entry.first); });
  }
  // Any such gap holds one of these points.
  for (const float share : {0.5F, 0.25F, 0.75F}) {
    const float point = low_[widest] + share * range;
    size_t below = 0;
    float before = -kInfinity;
    float after = kInfinity;
    for (const auto& [value, row] : placed) {
      below += value < point;
      before = greater(value < point ? value : before, before);
      after = lesser(value < point ? after : value, after);
    }
    if (below < fewest || below + fewest > placed.size() || !(after - before > range / 4)) continue;
    std::array<size_t, 2> next{below, 0};  // Each side stays in order.
    for (const auto& [value, row] : placed) rows[next[value < point]++] = row;
    rows = rows.first(placed.size());
    const float first = cut(rows.first(below), fewest, depth - 1);
    return std::max(first, cut(rows.subspan(below), fewest, depth - 1));
  }
  parts_.emplace_back(rows);
  return range / 2;
}

std::unique_ptr<Rounder> FarGroups::rounder(Width width) const {
  return std::make_unique<PlainRounder<RowsOfScorer>>(row_at_, dim_, width);
}

}  // namespace torchpq::TORCHPQ_SET
