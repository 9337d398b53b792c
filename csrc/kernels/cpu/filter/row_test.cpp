#include "kernels/cpu/filter/row_test.h"

#include "kernels/cpu/simd/transpose.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Up to this many values, comparing a vector of rows with each beats hashing the rows.
constexpr int64_t kShortSet = 16;

// Up to this many rows of a word are tested one by one.
constexpr int kFewRows = 3;

bool is_hashed(const Condition& condition) { return condition.width > kShortSet; }

// Each lane gathers the bits of its own rows, so that lanes are combined once and not per vector.
template <class T, class Predicate>
[[gnu::always_inline]] inline Word test_word(const T* column, const Predicate& passes) {
  using Bits = std::conditional_t<sizeof(T) == 4, U32, U64>;
  constexpr int64_t kOwnLanes = kLanesOf<Bits>;
  constexpr int64_t kRowsAtOnce = 8 * sizeof(T);
  Bits lane_bits{};
  unrolled<kOwnLanes>([&](auto lane) { lane_bits[lane()] = 1 << lane; });
  const auto bits_from = [&](int64_t first) {
    Bits bits{};
    unrolled<kRowsAtOnce / kOwnLanes>([&](auto vector) {
      const auto values = load<Vector<T>>(column + first + vector * kOwnLanes);
      bits = passes(values) ? bits | lane_bits << vector * kOwnLanes : bits;
    });
    return bits;
  };
  const auto either = [](auto a, auto b) { return a | b; };
  if constexpr (kRowsAtOnce == kWordRows) {
    return reduce(bits_from(0), either);
  } else {
    const U32 low = bits_from(0), high = bits_from(kRowsAtOnce);
    return reduce(std::bit_cast<U64>(shuffle<interleaved<T, 0>>(low, high) |
                                     shuffle<interleaved<T, 1>>(low, high)),
                  either);
  }
}

}  // namespace

RowTest::RowTest(const CpuContext& context, const Condition& condition, int64_t rows, Range queries,
                 Buckets buckets)
    : condition_(condition), rows_(rows), shape_(condition.width, buckets) {
  if (condition.is_shared) queries = {0, 1};
  with_field_type(condition, [&](const auto* /*column*/, const auto* all_values) {
    const auto* values = all_values + queries.begin * condition.width;
    condition_.values = values;
    if (!is_hashed(condition)) return;
    tally("hashed_sets", queries.size());
    tables_ = Buffer<uint32_t>(queries.size() * shape_.words());
    for_each_item(context, queries.size(), 5 * condition.width, [&](int64_t query) {
      ValueSet(values + query * condition.width, shape_, &tables_[query * shape_.words()]).build();
    });
  });
}

int64_t RowTest::bytes_per_query(const Condition& condition, Buckets buckets) {
  if (condition.is_shared || !is_hashed(condition)) return 0;
  return SetShape(condition.width, buckets).words() * int64_t{sizeof(uint32_t)};
}

double RowTest::cycles_per_row() const {
  return is_hashed(condition_) ? 6 : 0.3 * static_cast<double>(condition_.width);
}

// Calls body(column, passes), where passes takes a value and, unless it hashes, a vector of them.
template <class Body>
void RowTest::with_predicate(int64_t query, const Body& body) const {
  if (condition_.is_shared) query = 0;
  with_field_type(condition_, [&]<class T>(const T* column, const T* all_values) {
    const int64_t width = condition_.width;
    const T* values = all_values + query * width;
    if (is_hashed(condition_)) {
      const ValueSet set(values, shape_, &tables_[query * shape_.words()]);
      const bool wants_members = condition_.test == Test::kIn;
      return body(column, [=](T x) { return (set.find(x) != 0) == wants_members; });
    }
    const auto is_member = [=](auto x) {
      decltype(x < x) found{};
      for (int64_t i = 0; i < width; ++i) found |= x == values[i];
      return found;
    };
    const T value = width > 0 ? values[0] : 0;
    switch (condition_.test) {
      case Test::kEqual:
        return body(column, [=](auto x) { return x == value; });
      case Test::kNotEqual:
        return body(column, [=](auto x) { return x != value; });
      case Test::kLess:
        return body(column, [=](auto x) { return x < value; });
      case Test::kAtMost:
        return body(column, [=](auto x) { return x <= value; });
      case Test::kGreater:
        return body(column, [=](auto x) { return x > value; });
      case Test::kAtLeast:
        return body(column, [=](auto x) { return x >= value; });
      case Test::kIn:
        return body(column, is_member);
      case Test::kNotIn:
        return body(column, [=](auto x) { return is_member(x) == 0; });
      default:
        break;
    }
    if constexpr (std::is_integral_v<T>) {
      if (condition_.test == Test::kHasAny) {
        return body(column, [=](auto x) { return (x & value) != 0; });
      }
      const T wanted = condition_.test == Test::kHasAll ? value : 0;
      body(column, [=](auto x) { return (x & value) == wanted; });
    }
  });
}

void RowTest::narrow(int64_t query, int64_t first_word, std::span<Word> words) const {
  with_predicate(query, [=, rows = rows_]<class T, class Passes>(const T* column, Passes passes) {
    int64_t first = first_word * kWordRows;
    for (Word* word = words.data(); word != words.data() + words.size();
         ++word, first += kWordRows) {
      if constexpr (std::is_invocable_v<Passes, Vector<T>>) {
        if (std::popcount(*word) > kFewRows && first + kWordRows <= rows) {
          *word &= test_word(column + first, passes);
          continue;
        }
      }
      Word passing = 0;
      for (Word left = *word; left != 0; left &= left - 1) {
        const int bit = std::countr_zero(left);
        passing |= Word{passes(column[first + bit])} << bit;
      }
      *word = passing;
    }
  });
}

template <class Entry>
std::span<Entry> RowTest::keep_entries(int64_t query, std::span<Entry> entries) const {
  size_t total = 0;
  with_predicate(query, [&total, entries](const auto* column, auto passes) {
    size_t kept = 0;
    for (const Entry entry : entries) {
      entries[kept] = entry;
      kept += passes(column[key_row(entry)]);
    }
    total = kept;
  });
  return entries.first(total);
}

std::span<uint32_t> RowTest::keep(int64_t query, std::span<uint32_t> rows) const {
  return keep_entries(query, rows);
}

std::span<Key> RowTest::keep(int64_t query, std::span<Key> keys) const {
  return keep_entries(query, keys);
}

}  // namespace torchpq::TORCHPQ_SET
