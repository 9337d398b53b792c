// A row is known by a key: its cost, where lower is better, above its number. No two keys of a
// query are equal, so which are the least does not depend on the order in which they come.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

namespace torchpq::TORCHPQ_SET {

using Key = uint64_t;
constexpr Key kNoKey = ~Key{0};

inline Key make_key(uint32_t cost, uint32_t row) { return Key{cost} << 32 | row; }
constexpr uint32_t key_cost(Key key) { return key >> 32; }
inline uint32_t key_row(Key key) { return static_cast<uint32_t>(key); }

// Bits that sort as the float does.
inline uint32_t ordered_bits(float cost) {
  const auto bits = std::bit_cast<int32_t>(cost);
  return bits ^ (bits >> 31 | INT32_MIN);
}

inline float from_ordered_bits(uint32_t ordered) {
  const auto bits = static_cast<int32_t>(ordered);
  return std::bit_cast<float>(bits ^ (~bits >> 31 | INT32_MIN));
}

// What follows may read this many keys past the end of `keys`.
constexpr int64_t kKeyPadding = 32;

struct Thinned {
  int64_t count;
  Key greatest;
};

// Moves the least keys to the front, from `fewest` to `most` of them, and spoils the others.
Thinned thin(std::span<Key> keys, int64_t fewest, int64_t most);

// Fills `sorted` with the least keys, ascending. Spoils `keys`.
void sort_least(std::span<Key> keys, std::span<Key> sorted);

}  // namespace torchpq::TORCHPQ_SET
