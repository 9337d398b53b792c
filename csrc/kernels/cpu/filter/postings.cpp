#include "kernels/cpu/filter/postings.h"

#include <map>
#include <numeric>

namespace torchpq::TORCHPQ_SET {

bool Postings::can_serve(const Condition& condition, int64_t rows) {
  constexpr int64_t kBytesPerRow = sizeof(uint32_t) + sizeof(Key);
  return (condition.test == Test::kEqual || condition.test == Test::kIn) &&
         rows * kBytesPerRow <= kScratchLimit / 2;
}

// Up to four buckets, a link and an end for each value.
int64_t Postings::bytes_per_query(const Condition& condition) {
  return 6 * int64_t{sizeof(uint32_t)} * condition.width;
}

// A counting sort of the rows by the entry of their value.
Postings::Postings(const CpuContext& context, const Census& census, const Condition& condition,
                   int64_t queries)
    : census_(census),
      condition_(condition),
      shape_(queries * condition.width, 2),
      table_(shape_.words()),
      ends_(shape_.count + 1) {
  const Lists& lists = census.lists;
  const Buffer<uint32_t> entries(lists.rows);
  with_field_type(condition, [&](const auto* column, const auto* values) {
    const ValueSet set(values, shape_, table_.data());
    set.build();
    for_each_item(context, lists.rows, 8,
                  [&](int64_t row) { entries[row] = set.find(column[row]); });
  });
  const auto for_each_posting = [&](const auto& body) {
    for (int64_t list = 0; list < lists.count; ++list) {
      const Range rows = rows_of(lists, list);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (entries[row] != 0) body(ends_[entries[row]], make_key(list, row));
      }
    }
  };
  for_each_posting([](uint32_t& count, Key /*posting*/) { ++count; });
  postings_ = Buffer<Key>(std::reduce(ends_.begin(), ends_.end(), int64_t{0}));
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), uint32_t{0});
  for_each_posting([&](uint32_t& next, Key posting) { postings_[next++] = posting; });
}

std::vector<uint32_t> Postings::entries_of(uint32_t query) const {
  std::vector<uint32_t> entries;
  with_field_type(condition_, [&](const auto* /*column*/, const auto* values) {
    const ValueSet set(values, shape_, table_.data());
    for (const auto value : std::span(values + query * condition_.width, condition_.width)) {
      const uint32_t entry = set.find(value);
      if (entry != 0 && ends_[entry] > ends_[entry - 1]) entries.push_back(entry);
    }
  });
  std::ranges::sort(entries);
  entries.erase(std::ranges::unique(entries).begin(), entries.end());
  return entries;
}

std::vector<std::vector<uint32_t>> Postings::alike(std::span<const uint32_t> queries) const {
  const bool has_one_value =
      census_.own.conditions().size() == 1 && condition_.test == Test::kEqual;
  std::vector<std::vector<uint32_t>> groups;
  std::map<std::vector<uint32_t>, size_t> places;
  for (const uint32_t query : queries) {
    const size_t place = has_one_value
                             ? places.try_emplace(entries_of(query), groups.size()).first->second
                             : groups.size();
    if (place == groups.size()) groups.emplace_back();
    groups[place].push_back(query);
  }
  return groups;
}

bool Postings::find(std::span<const uint32_t> group, Passing& passing) const {
  constexpr double kCyclesPerPosting = 25;
  const uint32_t query = group.front();
  const std::vector<uint32_t> entries = entries_of(query);
  int64_t count = 0;
  for (const uint32_t entry : entries) count += ends_[entry] - ends_[entry - 1];
  if (static_cast<double>(count) * kCyclesPerPosting >
      static_cast<double>(census_.lists.rows * std::ssize(group)) * census_.own.cycles_per_row())
    return false;
  tally("posted", std::ssize(group));

  const Buffer<Key> memory(2 * count + kKeyPadding);
  Key* end = memory.data() + count;
  for (const uint32_t entry : entries) {
    end = std::copy_if(&postings_[ends_[entry - 1]], &postings_[ends_[entry]], end,
                       [&](Key posting) { return census_.shared.has(key_row(posting)); });
  }
  std::span<Key> keys(memory.data() + count, end);
  for (const RowTest& test : census_.own.conditions()) {
    if (&test.condition() != &condition_) keys = test.keep(query, keys);
  }
  if (entries.size() > 1 && !keys.empty()) {
    const std::span sorted(memory.data(), keys.size());
    sort_least(keys, sorted);
    keys = sorted;
  }

  passing.total = std::ssize(keys);
  for (int64_t first = 0, last = 0; first < passing.total; first = last) {
    const uint32_t list = key_cost(keys[first]);
    while (last < passing.total && key_cost(keys[last]) == list) ++last;
    passing.parts.push_back({list, last - first, first});
  }
  passing.rows.resize(keys.size());
  std::ranges::transform(keys, passing.rows.begin(), key_row);
  return true;
}

void Postings::unlist_crowded(Passing& passing) const {
  const double testing = census_.own.cycles_per_row();
  for (Passing::Part& part : passing.parts) {
    const int64_t scanned = rows_of(census_.lists, part.list).size();
    if (part.count > census_.listed.most_rows(scanned, testing)) part.first = Passing::kNotListed;
  }
}

}  // namespace torchpq::TORCHPQ_SET
