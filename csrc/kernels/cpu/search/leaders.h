// The best k rows so far of each query, shared by all threads.
#pragma once

#include <atomic>
#include <span>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/filter/own_tests.h"
#include "kernels/cpu/search/keys.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

class Leaders {
 public:
  // As k: keep no keys, and count those below the bar that a query is reset with.
  static constexpr int64_t kOnlyCount = 0;

  Leaders(const CpuContext& context, int64_t queries, int64_t k);

  static int64_t bytes_per_query(int64_t k);

  int64_t k() const { return k_; }
  bool only_count() const { return k_ == kOnlyCount; }
  int64_t count(int64_t query) const { return boards_[query].count; }

  // From now on, offers of rows that fail `tests` are turned down. A scanner may save itself work
  // by asking first.
  void set_tests(const OwnTests* tests) {
    tests_ = tests;
    is_picky_ = !tests->empty();
  }
  const OwnTests* tests() const { return tests_; }
  bool is_picky() const { return is_picky_; }

  // Forgets the query's rows. Must precede any other use of it. Keys from `bar` up are not wanted.
  void reset(int64_t query, Key bar = kNoKey);

  bool has_k(int64_t query) const { return boards_[query].count >= k_; }

  // No key from this one up can be among the query's best k.
  Key bar(int64_t query) const { return boards_[query].bar.load(std::memory_order_relaxed); }

  void prefetch_bar(int64_t query) const { __builtin_prefetch(&boards_[query]); }

  // The keys must be below a bar that the query has had. Spoils them.
  void offer(int64_t query, std::span<Key> keys);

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
    int64_t thin_at = 0;  // the count at which to thin
    SpinLock lock;
  };

  std::span<Key> keys_of(int64_t query) const;
  void thin_to(int64_t query, int64_t most);

  int64_t k_;
  int64_t stride_;
  const OwnTests* tests_ = nullptr;
  bool is_picky_ = false;
  Buffer<Board> boards_;
  Buffer<Key> keys_;  // (queries, stride)
};

}  // namespace torchpq::TORCHPQ_SET
