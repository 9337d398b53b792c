// The rows that pass the mask and the conditions that all queries share. A row is tested when it
// is first asked for, so a search of a few lists pays for those alone. Any thread may ask.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/cpu/filter/row_test.h"
#include "kernels/search.h"

namespace torchpq::TORCHPQ_SET {

inline bool is_for_all(const Condition& condition, const Search& args) {
  return condition.is_shared || args.count == 1;
}

// The words that hold `rows`.
inline Range words_of(Range rows) {
  return {rows.begin / kWordRows, rows.size() == 0 ? 0 : ceil_div(rows.end, kWordRows)};
}

// Writes the rows of some words and returns their end. May write a vector more.
uint32_t* append_rows(uint32_t* to, int64_t first_word, std::span<const Word> words);

class SharedRows {
 public:
  SharedRows(const CpuContext& context, const Search& args);

  bool are_all() const { return mask_ == nullptr && tests_.empty(); }

  // Word `index`, which must be one of words_of(rows), with no bit set outside `rows`.
  Word word(Range rows, int64_t index) const {
    const int64_t first = index * kWordRows;
    const Word within = ~Word{0} << std::max<int64_t>(rows.begin - first, 0) &
                        ~Word{0} >> std::max<int64_t>(first + kWordRows - rows.end, 0);
    if (are_all()) return within;
    if (!is_tested_[index / kBlockWords].load(std::memory_order_acquire)) test(index / kBlockWords);
    return within & std::atomic_ref(words_[index]).load(std::memory_order_relaxed);
  }

  bool has(int64_t row) const { return word({row, row + 1}, row / kWordRows) != 0; }
  int64_t count(Range rows) const;

  // Writes those of `rows` as append_rows does.
  uint32_t* append(uint32_t* to, Range rows) const;

  // Of all rows, with every thread's help.
  int64_t count(const CpuContext& context) const;

 private:
  static constexpr int64_t kBlockWords = 4;

  void test(int64_t block) const;

  int64_t rows_;
  const bool* mask_;
  std::vector<RowTest> tests_;
  Buffer<Word> words_;
  mutable std::vector<std::atomic<bool>> is_tested_;  // of each block
};

}  // namespace torchpq::TORCHPQ_SET
