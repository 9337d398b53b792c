#include "kernels/cpu/search/leaders.h"

#include <mutex>

namespace torchpq::TORCHPQ_SET {
namespace {

// Up to this k a board is kept sorted. Beyond it keys pile up, and are thinned now and then.
constexpr int64_t kMaxSortedK = 16;

int64_t stride_for(int64_t k) { return k <= kMaxSortedK ? k : 2 * k + kKeyPadding; }

// Puts `key` among the `count` sorted keys before it.
void insert(Key* keys, int64_t count, Key key) {
  for (; count > 0 && keys[count - 1] > key; --count) keys[count] = keys[count - 1];
  keys[count] = key;
}

}  // namespace

Leaders::Leaders(const CpuContext& context, int64_t queries, int64_t k)
    : k_(k), stride_(stride_for(k)), boards_(queries), keys_(queries * stride_) {
  fault_in(context, keys_.data(), queries * stride_);
}

int64_t Leaders::bytes_per_query(int64_t k) {
  return static_cast<int64_t>(sizeof(Board) + sizeof(Key) * stride_for(k));
}

void Leaders::reset(int64_t query, Key bar) {
  Board& board = *std::construct_at(&boards_[query]);
  board.bar.store(bar, std::memory_order_relaxed);
  // Thinning holds the lock, and other threads wait. A given bar is close enough to do without.
  board.thin_at = bar == kNoKey ? k_ : 2 * k_;
}

std::span<Key> Leaders::keys_of(int64_t query) const {
  return {&keys_[query * stride_], static_cast<size_t>(boards_[query].count)};
}

void Leaders::thin_to(int64_t query, int64_t most) {
  Board& board = boards_[query];
  const Thinned thinned = thin(keys_of(query), k_, most);
  board.count = thinned.count;
  board.thin_at = thinned.count + k_ / 2;
  board.bar.store(thinned.greatest, std::memory_order_relaxed);
}

void Leaders::offer(int64_t query, std::span<Key> keys) {
  if (is_picky_ && !keys.empty()) keys = tests_->passing(query, keys);
  if (keys.empty()) return;
  Board& board = boards_[query];
  Key* own = &keys_[query * stride_];
  const std::scoped_lock lock(board.lock);
  if (only_count()) {
    board.count += std::ranges::count_if(keys, [bar = bar(query)](Key key) { return key < bar; });
    return;
  }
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
    const int64_t taken = std::min(std::ssize(keys), 2 * k_ - board.count);
    std::copy_n(keys.begin(), taken, own + board.count);
    board.count += taken;
    keys = keys.subspan(taken);
    if (board.count >= board.thin_at) thin_to(query, k_ + k_ / 8);
  }
}

Key Leaders::tighten(int64_t query) {
  if (boards_[query].count > k_) thin_to(query, k_);
  return bar(query);
}

int64_t Leaders::finish(int64_t query, bool by_row, Key* sorted) {
  if (by_row) {
    tighten(query);
    for (Key& key : keys_of(query)) key = std::rotl(key, 32);
  }
  const int64_t found = std::min(boards_[query].count, k_);
  if (k_ <= kMaxSortedK) {
    for (int64_t i = 0; i < found; ++i) insert(sorted, i, keys_of(query)[i]);
  } else {
    sort_least(keys_of(query), {sorted, sorted + found});
  }
  return found;
}

}  // namespace torchpq::TORCHPQ_SET
