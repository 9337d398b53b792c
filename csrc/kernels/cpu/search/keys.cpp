// Quickselect and quicksort, with no branch that depends on one key.
#include "kernels/cpu/search/keys.h"

#include <array>
#include <memory>

#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr int64_t kKeyLanes = kLanesOf<U64>;
constexpr int64_t kFewVectors = 4;
constexpr int64_t kFewKeys = kFewVectors * kKeyLanes;
static_assert(kFewKeys <= kKeyPadding);

// Pivots that take more rounds than this are failing, and the standard library takes over.
constexpr int kMaxRounds = 64;

// Writes up to kFewKeys keys in order, each by counting those that are less.
void sort_few(std::span<const Key> keys, Key* sorted) {
  std::array<U64, kFewVectors> own;
  std::array<U64, kFewVectors> ranks{};
  unrolled<kFewVectors>([&](auto v) { own[v] = load<U64>(keys.data() + v * kKeyLanes); });
  for (size_t i = 0; i < keys.size(); ++i) {
    sorted[i] = keys[i];  // Lists that overlap can bring equal keys, which would leave a hole.
    unrolled<kFewVectors>([&](auto v) { ranks[v] = own[v] > keys[i] ? ranks[v] + 1 : ranks[v]; });
  }
  const auto places = std::bit_cast<std::array<uint64_t, kFewKeys>>(ranks);
  for (size_t i = 0; i < keys.size(); ++i) sorted[places[i]] = keys[i];
}

// Three keys from all over, ascending.
std::array<Key, 3> sample_of(std::span<const Key> keys) {
  const Key a = keys[keys.size() / 6];
  const Key b = keys[keys.size() / 2];
  const Key c = keys[keys.size() * 5 / 6];
  const Key low = lesser(lesser(a, b), c);
  const Key high = greater(greater(a, b), c);
  return {low, a ^ b ^ c ^ low ^ high, high};
}

// Moves the keys above `pivot` to `highs`, closes up the others and counts them. It is stable.
int64_t partition(std::span<Key> keys, Key pivot, Key* highs) {
  const int64_t count = std::ssize(keys);
  int64_t lows = 0;
  int64_t i = 0;
  for (; i + kKeyLanes <= count; i += kKeyLanes) {
    lows += part_lanes(load<U64>(&keys[i]), pivot, &keys[lows], highs + i - lows);
  }
  for (; i < count; ++i) {
    const Key key = keys[i];
    keys[lows] = highs[i - lows] = key;
    lows += key <= pivot;
  }
  return lows;
}

// As sort_least. `spare` has room for all the keys.
void quicksort(std::span<Key> keys, std::span<Key> sorted, Key* spare, int rounds) {
  const int64_t count = std::ssize(keys);
  const int64_t wanted = std::ssize(sorted);
  if (count <= kFewKeys) {
    sort_few(keys, wanted == count ? sorted.data() : spare);
    if (wanted < count) std::copy_n(spare, wanted, sorted.begin());
    return;
  }
  if (rounds == kMaxRounds) {
    std::ranges::partial_sort_copy(keys, sorted);
    return;
  }
  // Rows of one cost stay together, as they mostly came in order and then need no sorting.
  const auto [low, middle, high] = sample_of(keys);
  Key pivot = middle;
  if (key_cost(low) < key_cost(high)) {
    pivot = make_key(key_cost(middle) - (key_cost(middle) == key_cost(high)), UINT32_MAX);
  } else if (std::ranges::is_sorted(keys)) {
    std::copy_n(keys.begin(), wanted, sorted.begin());
    return;
  }
  const int64_t lows = partition(keys, pivot, spare);
  Key* highs_end = spare + (count - lows);
  quicksort(keys.first(lows), sorted.first(std::min(lows, wanted)), highs_end, rounds + 1);
  if (lows < wanted) quicksort({spare, highs_end}, sorted.subspan(lows), keys.data(), rounds + 1);
}

auto spare_for(std::span<const Key> keys) {
  return std::make_unique_for_overwrite<Key[]>(keys.size() + kKeyPadding);
}

}  // namespace

Thinned thin(std::span<Key> keys, int64_t fewest, int64_t most) {
  const auto spare = spare_for(keys);
  int64_t below = 0;  // keys that stay for sure; `keys` shrinks to those in doubt
  for (int round = 0; std::ssize(keys) > kFewKeys && round < kMaxRounds; ++round) {
    const Key pivot = sample_of(keys)[1];
    const int64_t lows = partition(keys, pivot, spare.get());
    if (below + lows > most) {
      keys = keys.first(lows);
    } else if (below + lows < fewest) {
      keys = keys.subspan(lows);
      std::copy_n(spare.get(), keys.size(), keys.begin());
      below += lows;
    } else {
      return {below + lows, pivot};
    }
  }
  if (std::ssize(keys) > kFewKeys) {
    std::ranges::partial_sort_copy(keys, std::span(spare.get(), fewest - below));
  } else {
    sort_few(keys, spare.get());
  }
  std::copy_n(spare.get(), fewest - below, keys.begin());
  return {fewest, keys[fewest - below - 1]};
}

void sort_least(std::span<Key> keys, std::span<Key> sorted) {
  quicksort(keys, sorted, spare_for(keys).get(), 0);
}

}  // namespace torchpq::TORCHPQ_SET
