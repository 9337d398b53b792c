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
  for (auto passing = next_passing(); !passing.empty(); passing = next_passing()) {
    if (are_scattered(passing)) fetch(passing);
    if (const Rows rows = without_spare_copies(passing); !rows.empty()) return rows;
  }
  return {};
}

std::span<uint32_t> Tiles::next_passing() {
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
      const Word word = shared.word(scan_.rows, index);
      if (word != 0) held_ = append_rows(&rows_[held_], index, {&word, 1}) - rows_.data();
    }
  }
  taken_ = std::min(held_, limit_);
  return std::span(rows_).first(taken_);
}

// Only a tile that starts with copies is looked through, so other data pays for one comparison.
Rows Tiles::without_spare_copies(std::span<uint32_t> rows) {
  const RowMemory& memory = *scan_.memory;
  const int64_t useful = scan_.useful_copies;
  if (useful == 0) return rows;
  if (copies_ == 0 || !memory.are_copies(original_, rows[0])) {
    if (rows.size() < 2 || !memory.are_copies(rows[0], rows[1])) return rows;
    original_ = rows[0];
    copies_ = 0;
  }
  size_t kept = 0;
  for (const uint32_t row : rows) {
    if (!memory.are_copies(original_, row) || ++copies_ <= useful) rows[kept++] = row;
  }
  tally("spare_copies", static_cast<int64_t>(rows.size() - kept));
  return rows.first(kept);
}

// All scales, and as many rows as the L1 cache holds with ease.
void Tiles::fetch(Rows rows) const {
  const RowMemory& memory = *scan_.memory;
  const int64_t count =
      std::min(std::ssize(rows), (16 << 10) / round_up(memory.row_bytes, kCacheLine));
  for (const uint32_t row : rows.first(count)) memory.fetch(row);
  if (memory.scales == nullptr) return;
  for (const uint32_t row : rows.subspan(count)) __builtin_prefetch(memory.scales + row);
}

void ByteBlocks::copy_runs(Rows rows) {
  for (int64_t first = 0, end = 1; first < std::ssize(rows); first = end++) {
    while (end < std::ssize(rows) && rows[end] == rows[end - 1] + 1) ++end;
    std::memcpy(&copy_[first * bytes_], data_ + rows[first] * bytes_, (end - first) * bytes_);
  }
}

// Meanwhile fetches the rows that follow, into the next block.
void ByteBlocks::copy_scattered(Rows rows, int64_t count) {
  const int64_t lead = ceil_div<int64_t>(2048, bytes_ + kCacheLine);
  const RowMemory memory{data_, bytes_, 0};
  for (int64_t i = 0; i < count; ++i) {
    if (i + lead < std::ssize(rows)) memory.fetch(rows[i + lead]);
    std::memcpy(&copy_[i * bytes_], data_ + rows[i] * bytes_, bytes_);
  }
}

}  // namespace torchpq::TORCHPQ_SET
