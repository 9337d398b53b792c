#include "kernels/cpu/filter/chosen_rows.h"

namespace torchpq::TORCHPQ_SET {

void ChosenRows::set_tile(const Scan& scan, Rows tile, const Leaders& leaders, int64_t fewest) {
  words_ = 0;
  tests_ = leaders.tests();
  if (tests_->conditions().empty() || std::ssize(scan.queries) < fewest || !scan.listed.empty())
    return;
  const Range words = words_of({tile.front(), int64_t{tile.back()} + 1});
  if (words.size() > kMostWords) return;
  tile_ = tile;
  first_word_ = words.begin;
  words_ = words.size();
  std::fill_n(in_tile_.begin(), words_, 0);
  for (const uint32_t row : tile)
    in_tile_[row / kWordRows - first_word_] |= Word{1} << row % kWordRows;
  std::transform_exclusive_scan(in_tile_.begin(), in_tile_.begin() + words_, rows_before_.begin(),
                                0, std::plus{}, [](Word word) { return std::popcount(word); });
}

bool ChosenRows::test(int64_t query, int64_t most) {
  std::array<Word, kMostWords> memory;
  const std::span words = std::span(memory).first(words_);
  std::copy_n(in_tile_.begin(), words_, words.begin());
  for (const RowTest& test : tests_->conditions()) test.narrow(query, first_word_, words);
  count_ = 0;
  for (const Word word : words) count_ += std::popcount(word);
  if (count_ > most) return false;

  tally("chosen", count_);
  append_rows(rows_.data(), first_word_, words);
  const uint32_t first = tile_.front();
  if (tile_.back() - first == tile_.size() - 1) {
    for (int64_t i = 0; i < count_; i += kLanes) store(&places_[i], load<U32>(&rows_[i]) - first);
  } else {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t word = rows_[i] / kWordRows - first_word_;
      const Word lower = (Word{1} << rows_[i] % kWordRows) - 1;
      places_[i] = rows_before_[word] + std::popcount(in_tile_[word] & lower);
    }
  }
  store(&places_[count_], U32{});
  return true;
}

}  // namespace torchpq::TORCHPQ_SET
