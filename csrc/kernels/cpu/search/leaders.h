// The best k rows so far of each query, shared by all threads.
//
// A row is known by a key: its cost, where lower is better, above its number. No two keys are
// equal, so the outcome does not depend on the order in which they are offered.
#pragma once

#include <atomic>
#include <span>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

using Key = uint64_t;
constexpr Key kNoKey = ~Key{0};

inline Key make_key(uint32_t cost, uint32_t row) { return Key{cost} << 32 | row; }
inline uint32_t key_cost(Key key) { return key >> 32; }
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

class Leaders {
 public:
  Leaders(int64_t queries, int64_t k);

  static int64_t bytes_per_query(int64_t k);

  int64_t k() const { return k_; }

  // Forgets the query's rows. Must precede any other use of it. Keys from `bar` up are not wanted.
  void reset(int64_t query, Key bar = kNoKey);

  bool has_k(int64_t query) const { return boards_[query].count >= k_; }

  // No key from this one up can be among the query's best k.
  Key bar(int64_t query) const { return boards_[query].bar.load(std::memory_order_relaxed); }

  void prefetch_bar(int64_t query) const { __builtin_prefetch(&boards_[query]); }

  // The keys must be below a bar that the query has had.
  void offer(int64_t query, std::span<const Key> keys);

  // Lowers the bar to the query's k-th key, if it has one, and returns the bar. Not for use while
  // others offer, and nor is finish().
  Key tighten(int64_t query);

  // Writes the query's best keys, at most k, in ascending order and returns how many. With
  // `by_row`, the halves of each key are swapped first.
  int64_t finish(int64_t query, bool by_row, Key* sorted);

 private:
  struct alignas(kCacheLine) Board {
    std::atomic<Key> bar = kNoKey;
    int64_t count = 0;
    int64_t thin_at = 0;  // the count
    SpinLock lock;
  };

  void keep_best(Board& board, Key* keys) const;

  int64_t k_;
  int64_t capacity_;
  Buffer<Board> boards_;
  Buffer<Key> keys_;  // (queries, capacity)
};

}  // namespace torchpq::TORCHPQ_SET
