#include "kernels/cpu/search/far_groups.h"

#include "kernels/cpu/search/plain_rounder.h"

namespace torchpq::TORCHPQ_SET {

template <class Body>
void with_rows(const RowsOfScorer& row_at, const Body& body) {
  body(row_at);
}

std::span<const Rows> FarGroups::part(Rows rows, float extent) {
  // Each part costs every query a fixed amount, so they are few, and none is for a handful of rows.
  constexpr int kDepth = 2;
  constexpr size_t kLeastShare = 16;
  constexpr float kLeastGain = 4;
  rows_.assign(rows.begin(), rows.end());
  parts_.clear();
  if (!(kLeastGain * cut(rows_, 1 + rows.size() / kLeastShare, kDepth) < extent)) return {};
  return parts_;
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
  std::vector<float> values;
  if (depth > 0) {
    for (const uint32_t row : rows) values.push_back(row_at_(row)[widest]);
    std::erase_if(values, [](float value) { return std::isnan(value); });
    std::ranges::sort(values);
  }
  for (size_t below = fewest; below + fewest <= values.size(); ++below) {
    if (!(values[below] - values[below - 1] > range / 4)) continue;
    std::ranges::partition(rows,
                           [&](uint32_t row) { return row_at_(row)[widest] < values[below]; });
    const float first = cut(rows.first(below), fewest, depth - 1);
    return std::max(first, cut(rows.subspan(below), fewest, depth - 1));
  }
  std::ranges::sort(rows);
  parts_.emplace_back(rows);
  return range / 2;
}

std::unique_ptr<Rounder> FarGroups::rounder(Width width) const {
  return std::make_unique<PlainRounder<RowsOfScorer>>(row_at_, dim_, width);
}

}  // namespace torchpq::TORCHPQ_SET
