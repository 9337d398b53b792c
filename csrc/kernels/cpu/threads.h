// Shares work among torch's threads as they come free.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq::TORCHPQ_SET {

// Work is estimated in processor cycles, roughly. Less than this does not repay waking a thread.
constexpr double kCyclesPerThread = 20'000;

// Shares of the work for each thread, so that none is left waiting long for the last.
constexpr int64_t kSharesPerThread = 8;

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }

  // Part `index` of `parts` nearly equal ones.
  Range part(int64_t index, int64_t parts) const {
    const auto edge = [&](int64_t i) {
      return begin + size() / parts * i + std::min(i, size() % parts);
    };
    return {edge(index), edge(index + 1)};
  }
};

inline int64_t threads_for(const CpuContext& context, double cycles) {
  return static_cast<int64_t>(std::clamp<double>(cycles / kCyclesPerThread, 1, context.threads()));
}

// The context of one thread's own work, while the others are busy with theirs.
class SerialContext final : public CpuContext {
 public:
  int threads() const override { return 1; }

  void parallel_for(int64_t count, int64_t /*grain*/,
                    const std::function<void(int64_t, int64_t)>& body) const override {
    body(0, count);
  }

 private:
  void* allocate(int64_t /*bytes*/) override { throw std::bad_alloc(); }  // workers use Buffer
};

// For sections far shorter than the sleep and wake of a mutex.
class SpinLock {
 public:
  void lock() {
    constexpr int kSpinsPerYield = 1 << 14;
    while (held_.exchange(true, std::memory_order_acquire)) {
      for (int64_t spins = 1; held_.load(std::memory_order_relaxed); ++spins) {
        if (spins % kSpinsPerYield == 0) std::this_thread::yield();
      }
    }
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

// Hands out 0 to count - 1, each once.
class Queue {
 public:
  explicit Queue(int64_t count) : count_(count) {}

  bool take(int64_t& item) {
    item = next_.fetch_add(1, std::memory_order_relaxed);
    return item < count_;
  }

 private:
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
};

// Calls worker(queue) on up to `threads` threads, which between them take `count` items from it.
template <class Worker>
void run_workers(const CpuContext& context, int64_t threads, int64_t count, const Worker& worker) {
  Queue queue(count);
  if (std::min(threads, count) <= 1) {
    worker(queue);
  } else {
    context.parallel_for(std::min(threads, count), 1, [&](int64_t, int64_t) { worker(queue); });
  }
}

// Calls body(range) on ranges that together cover `count` items of `cycles` each.
template <class Body>
void for_each_range(const CpuContext& context, int64_t count, int64_t cycles, const Body& body) {
  const int64_t threads =
      threads_for(context, static_cast<double>(count) * static_cast<double>(cycles));
  const int64_t parts = std::min(count, threads == 1 ? 1 : threads * kSharesPerThread);
  run_workers(context, threads, parts, [&](Queue& queue) {
    for (int64_t part = 0; queue.take(part);) body(Range{0, count}.part(part, parts));
  });
}

template <class Body>
void for_each_item(const CpuContext& context, int64_t count, int64_t cycles, const Body& body) {
  for_each_range(context, count, cycles, [&](Range range) {
    for (int64_t item = range.begin; item < range.end; ++item) body(item);
  });
}

}  // namespace torchpq::TORCHPQ_SET
