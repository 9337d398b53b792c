#include "kernels/cpu/filter/census.h"

#include <array>
#include <utility>

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr int64_t kStretchWords = 24;

void list_rows(int64_t first_word, std::span<const Word> words, std::vector<uint32_t>& rows) {
  std::array<uint32_t, kStretchWords * kWordRows + kLanes> own;
  rows.insert(rows.end(), own.data(), append_rows(own.data(), first_word, words));
}

}  // namespace

void Census::add(int64_t list, std::span<const uint32_t> queries,
                 std::span<Passing> passing) const {
  const Range rows = rows_of(lists, list);
  const int64_t scanned = shared.count(rows);
  if (scanned == 0) return;
  if (own.conditions().empty()) {
    for (Passing& each : passing) {
      each.parts.push_back({list, scanned, Passing::kNotListed});
      each.total += scanned;
    }
    return;
  }

  std::array<Passing::Part, kMostQueries> parts;
  for (size_t i = 0; i < queries.size(); ++i) parts[i] = {list, 0, std::ssize(passing[i].rows)};
  const int64_t most = listed.most_rows(scanned, own.cycles_per_row());
  const Range all = words_of(rows);
  const double most_per_word = static_cast<double>(most) / static_cast<double>(all.size());
  int64_t open = std::ssize(queries);
  for (int64_t first = all.begin; first < all.end && open > 0; first += kStretchWords) {
    const int64_t size = std::min(kStretchWords, all.end - first);
    std::array<Word, kStretchWords> common{};
    for (int64_t w = 0; w < size; ++w) common[w] = shared.word(rows, first + w);
    // Listing stops as soon as it is on course for too many rows.
    const auto so_far = static_cast<double>(first + size - all.begin);
    const int64_t allowed =
        std::min(most, static_cast<int64_t>(most_per_word * so_far) + kTileRows);
    for (size_t i = 0; i < queries.size(); ++i) {
      Passing::Part& part = parts[i];
      if (part.first == Passing::kNotListed && !must_count) continue;
      std::array<Word, kStretchWords> copy = common;
      const std::span words = std::span(copy).first(size);
      for (const RowTest& test : own.conditions()) test.narrow(queries[i], first, words);
      int64_t found = 0;
      for (const Word word : words) found += std::popcount(word);
      part.count += found;
      if (part.first == Passing::kNotListed || found == 0) continue;
      if (part.count <= allowed) {
        list_rows(first, words, passing[i].rows);
      } else {
        passing[i].rows.resize(std::exchange(part.first, Passing::kNotListed));
        open -= must_count ? 0 : 1;
      }
    }
  }
  for (size_t i = 0; i < queries.size(); ++i) {
    if (parts[i].count > 0) passing[i].parts.push_back(parts[i]);
    passing[i].total += parts[i].count;
  }
}

}  // namespace torchpq::TORCHPQ_SET
