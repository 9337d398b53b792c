#include "kernels/cpu/filter/shared_rows.h"

#include <array>

#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {
namespace {

Word word_of_mask(const bool* mask, int64_t count) {
  Word word = 0;
  int64_t i = 0;
  // The product moves the lowest bit of each byte into the highest byte.
  for (; i + 8 <= count; i += 8) word |= load<Word>(mask + i) * 0x0102040810204080 >> 56 << i;
  for (; i < count; ++i) word |= Word{mask[i]} << i;
  return word;
}

}  // namespace

// The first few rows of a word are written whether it has them or not, which saves a branch that
// nothing could predict.
uint32_t* append_rows(uint32_t* to, int64_t first_word, std::span<const Word> words) {
  constexpr int kFewRows = 4;
  auto first = static_cast<uint32_t>(first_word * kWordRows);
  for (Word word : words) {
    const int count = std::popcount(word);
    if (count <= kFewRows) {
      unrolled<kFewRows>([&](auto i) {
        to[i] = first + std::countr_zero(word);
        word &= word - 1;
      });
      to += count;
    } else {
      for (uint32_t bit = 0; bit < kWordRows; bit += kLanes) {
        to = append_lanes(to, lane_numbers() + (first + bit), word >> bit & kAllLanes);
      }
    }
    first += kWordRows;
  }
  return to;
}

SharedRows::SharedRows(const CpuContext& context, const Search& args)
    : rows_(args.lists.rows), mask_(args.top.mask) {
  const Range first{args.filter.first_query, args.filter.first_query + 1};
  for (const Condition& condition : args.filter.conditions) {
    if (!is_for_all(condition, args)) continue;
    tests_.emplace_back(context, condition, rows_, first, RowTest::kForManyRows);
  }
  if (are_all()) return;
  std::ranges::sort(tests_, {}, &RowTest::cycles_per_row);
  const int64_t blocks = ceil_div(rows_, kBlockWords * kWordRows);
  words_ = Buffer<Word>(blocks * kBlockWords);
  is_tested_ = std::vector<std::atomic<bool>>(blocks);
}

// Threads that race here store the same words.
void SharedRows::test(int64_t block) const {
  const int64_t first_word = block * kBlockWords;
  std::array<Word, kBlockWords> words{};
  for (int64_t i = 0; i < kBlockWords; ++i) {
    const int64_t first = (first_word + i) * kWordRows;
    const int64_t count = std::min(rows_ - first, kWordRows);
    if (count <= 0) break;
    words[i] =
        mask_ != nullptr ? word_of_mask(mask_ + first, count) : ~Word{0} >> (kWordRows - count);
  }
  for (const RowTest& test : tests_) test.narrow(0, first_word, words);
  for (int64_t i = 0; i < kBlockWords; ++i) {
    std::atomic_ref(words_[first_word + i]).store(words[i], std::memory_order_relaxed);
  }
  is_tested_[block].store(true, std::memory_order_release);
  tally("tested_once", kBlockWords * kWordRows);
}

int64_t SharedRows::count(Range rows) const {
  if (are_all()) return rows.size();
  const Range words = words_of(rows);
  int64_t passing = 0;
  for (int64_t i = words.begin; i < words.end; ++i) passing += std::popcount(word(rows, i));
  return passing;
}

uint32_t* SharedRows::append(uint32_t* to, Range rows) const {
  const Range words = words_of(rows);
  for (int64_t i = words.begin; i < words.end; ++i) {
    const Word passing = word(rows, i);
    if (passing != 0) to = append_rows(to, i, {&passing, 1});
  }
  return to;
}

int64_t SharedRows::count(const CpuContext& context) const {
  if (are_all()) return rows_;
  std::atomic<int64_t> passing = 0;
  for_each_range(context, rows_, 1, [&](Range own) { passing += count(own); });
  return passing;
}

}  // namespace torchpq::TORCHPQ_SET
