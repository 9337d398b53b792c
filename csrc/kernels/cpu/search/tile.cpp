#include "kernels/cpu/search/tile.h"

namespace torchpq::TORCHPQ_SET {

Tiles::Tiles(const Scan& scan, int64_t limit) : scan_(scan), limit_(limit), next_(scan.rows.begin) {
  if (!scan.listed.empty()) return;
  // Tiles of even size, since each costs every query a fixed amount.
  const int64_t count = scan.step > 1 ? scan.rows.size() : scan.shared->count(scan.rows);
  if (count > 0) limit_ = round_up(ceil_div(count, ceil_div(count, limit)), kBlockRows);
}

Rows Tiles::next() {
  if (!scan_.listed.empty()) {
    const Rows rest = scan_.listed.subspan(taken_);
    const int64_t count = std::min(limit_, std::ssize(rest));
    taken_ += count;
    return rest.first(count);
  }
  const SharedRows& shared = *scan_.shared;
  const int64_t end = scan_.rows.end;
  // A word may have brought more rows than the last tile took.
  if (taken_ > 0) held_ = std::copy(&rows_[taken_], &rows_[held_], rows_.data()) - rows_.data();
  if (scan_.step > 1) {
    for (; next_ < end && held_ < limit_; ++next_) {
      rows_[held_] = static_cast<uint32_t>(next_ * scan_.step);
      held_ += shared.has(next_ * scan_.step);
    }
  } else if (shared.are_all()) {
    held_ = std::min(limit_, end - next_);
    std::iota(rows_.begin(), rows_.begin() + held_, static_cast<uint32_t>(next_));
    next_ += held_;
  } else {
    for (; next_ < end && held_ < limit_; next_ = (next_ / kWordRows + 1) * kWordRows) {
      const int64_t index = next_ / kWordRows;
      held_ = append_rows(&rows_[held_], index, shared.word(scan_.rows, index)) - rows_.data();
    }
  }
  taken_ = std::min(held_, limit_);
  return {rows_.data(), static_cast<size_t>(taken_)};
}

}  // namespace torchpq::TORCHPQ_SET
