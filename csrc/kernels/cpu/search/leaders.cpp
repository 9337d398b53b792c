#include "kernels/cpu/search/leaders.h"

#include <array>
#include <mutex>
#include <numeric>

namespace torchpq::TORCHPQ_SET {
namespace {

// Up to this k a board is kept sorted. Beyond it keys pile up, and are thinned now and then.
constexpr int64_t kMaxSortedK = 16;

int64_t capacity_for(int64_t k) { return k <= kMaxSortedK ? k : 2 * k; }

// Counts the keys within [low, high] in buckets of equal width.
struct Histogram {
  static constexpr int kBits = 8;

  Histogram(std::span<const Key> keys, Key low, Key high)
      : low(low), shift(std::max(0, 64 - kBits - std::countl_zero(high - low))) {
    for (const Key key : keys) {
      if (key - low <= high - low) ++counts[bucket(key)];
    }
  }

  uint64_t bucket(Key key) const { return (key - low) >> shift; }

  Key low;
  int shift;
  std::array<uint32_t, 1 << kBits> counts{};
};

std::pair<Key, Key> extremes(std::span<const Key> keys) {
  Key low = kNoKey;
  Key high = 0;
  for (const Key key : keys) {
    low = std::min(low, key);
    high = std::max(high, key);
  }
  return {low, high};
}

// The key that has `rank` keys below it.
Key select(std::span<const Key> keys, int64_t rank) {
  constexpr int64_t kFewKeys = 256;
  auto [low, high] = extremes(keys);
  for (int64_t within = kFewKeys; within >= kFewKeys;) {
    const Histogram histogram(keys, low, high);
    uint64_t bucket = 0;
    for (; rank >= histogram.counts[bucket]; ++bucket) rank -= histogram.counts[bucket];
    within = histogram.counts[bucket];
    low += bucket << histogram.shift;
    high = low + std::min(high - low, (Key{1} << histogram.shift) - 1);
  }
  std::array<Key, kFewKeys> few;
  int64_t count = 0;
  for (const Key key : keys) {
    few[count] = key;
    count += key - low <= high - low;
  }
  std::nth_element(few.begin(), few.begin() + rank, few.begin() + count);
  return few[rank];
}

// Puts `key` among the `count` sorted keys before it.
void insert(Key* keys, int64_t count, Key key) {
  for (; count > 0 && keys[count - 1] > key; --count) keys[count] = keys[count - 1];
  keys[count] = key;
}

// A radix sort from the top. It is stable, so rows that came in order with one cost need no more.
void sort_into(std::span<Key> keys, Key* sorted) {
  constexpr int64_t kFewKeys = 24;
  if (std::ssize(keys) <= kFewKeys) {
    for (int64_t i = 0; i < std::ssize(keys); ++i) insert(sorted, i, keys[i]);
    return;
  }
  const auto [low, high] = extremes(keys);
  Histogram histogram(keys, low, high);
  auto& ends = histogram.counts;
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), uint32_t{0});
  for (const Key key : keys) sorted[ends[histogram.bucket(key)]++] = key;
  uint32_t begin = 0;
  for (const uint32_t end : ends) {
    if (!std::is_sorted(sorted + begin, sorted + end)) {
      std::copy(sorted + begin, sorted + end, keys.begin() + begin);
      sort_into(keys.subspan(begin, end - begin), sorted + begin);
    }
    begin = end;
  }
}

}  // namespace

Leaders::Leaders(int64_t queries, int64_t k)
    : k_(k), capacity_(capacity_for(k)), boards_(queries), keys_(queries * capacity_) {}

int64_t Leaders::bytes_per_query(int64_t k) {
  return static_cast<int64_t>(sizeof(Board) + sizeof(Key) * capacity_for(k));
}

void Leaders::reset(int64_t query, Key bar) {
  Board& board = *std::construct_at(&boards_[query]);
  board.bar.store(bar, std::memory_order_relaxed);
  // Thinning holds the lock, and other threads wait. A given bar is close enough to do without.
  board.thin_at = bar == kNoKey ? k_ : capacity_;
}

void Leaders::keep_best(Board& board, Key* keys) const {
  const std::span<const Key> all(keys, board.count);
  const Key bar = select(all, k_ - 1);
  int64_t kept = 0;
  for (const Key key : all) {
    keys[kept] = key;
    kept += key <= bar;
  }
  board.count = k_;
  board.thin_at = k_ + k_ / 2;
  board.bar.store(bar, std::memory_order_relaxed);
}

void Leaders::offer(int64_t query, std::span<const Key> keys) {
  if (keys.empty()) return;
  Board& board = boards_[query];
  Key* own = &keys_[query * capacity_];
  const std::scoped_lock lock(board.lock);
  if (k_ <= kMaxSortedK) {
    for (const Key key : keys) {
      if (board.count < k_) {
        insert(own, board.count++, key);
      } else if (key < own[k_ - 1]) {
        insert(own, k_ - 1, key);
      }
    }
    if (board.count == k_) board.bar.store(own[k_ - 1], std::memory_order_relaxed);
    return;
  }
  while (!keys.empty()) {
    const int64_t taken = std::min(std::ssize(keys), capacity_ - board.count);
    std::copy_n(keys.begin(), taken, own + board.count);
    board.count += taken;
    keys = keys.subspan(taken);
    if (board.count >= board.thin_at) keep_best(board, own);
  }
}

Key Leaders::tighten(int64_t query) {
  if (boards_[query].count > k_) keep_best(boards_[query], &keys_[query * capacity_]);
  return bar(query);
}

int64_t Leaders::finish(int64_t query, bool by_row, Key* sorted) {
  tighten(query);
  const std::span<Key> best(&keys_[query * capacity_], boards_[query].count);
  if (by_row) {
    for (Key& key : best) key = std::rotl(key, 32);
  }
  sort_into(best, sorted);
  return std::ssize(best);
}

}  // namespace torchpq::TORCHPQ_SET
