// One block's running top k: keys that beat a limit gather in shared memory, and a histogram lowers
// the limit whenever they fill it. Every method is called by the whole block.
#pragma once

#include "kernels/cuda/search/histogram.cuh"
#include "kernels/cuda/search/sorting.cuh"

namespace torchpq::cuda {

class Selection {
 public:
  static constexpr int kPerThread = 8;  // keys that a thread offers between barriers

  // Little for a small k, as what shared memory leaves is the L1 cache that holds the codebook.
  static constexpr int shared_bytes(int k, int threads) {
    return static_cast<int>(bins_for(k) * sizeof(int) + capacity_for(k, threads) * sizeof(Key));
  }

  // Keeps the best k keys from `first` on whose grade is at most `worst`.
  __device__ Selection(void* shared, int k, Key first = 0, Grade worst = kNoGrade)
      : bins_(static_cast<int*>(shared)),
        k_(k),
        first_(first),
        limit_(make_key(min(worst, kNoGrade - 1), ~0u)),
        may_guess_(first == 0 && worst == kNoGrade) {
    __syncthreads();
    if (threadIdx.x == 0) count() = 0;
    __syncthreads();
  }

  // From here on, offers keep nothing. They count this thread's grades below `end`.
  __device__ void only_count(Grade end) { counts_below_ = end, may_guess_ = false; }
  __device__ unsigned counted() const { return counted_; }

  // Offers items [0, items), except those that `mask`, if given, bars. A warp calls
  // grade_at(i, lanes) with consecutive items, of which those in its first `lanes` lanes count.
  // kUnroll suits a cheap grade_at.
  //
  // In each round a thread grades up to kPerThread items, a block's width apart. Items that would
  // not fill the block once are spread, `span` to a warp, so that all warps share the scoring:
  //
  //   many  | warp 0 | warp 1 | ... | warp 0 | warp 1 | ...    span = kWarp
  //           grades[0]               grades[1]
  //   few   | w0 | w1 | w2 | ...                               span < kWarp; other lanes only help
  template <int kUnroll = 1, class GradeAt, class RowAt>
  __device__ void offer(int items, const bool* mask, const GradeAt& grade_at, const RowAt& row_at) {
    const int warps = blockDim.x / kWarp, span = min(shift_down(items + warps - 1, warps), kWarp);
    const int stride = blockDim.x, own_items = lane_id() < span ? items : 0;
    for (int round = 0; round < items; round += kPerThread * stride) {
      const int first = round + warp_id() * span + lane_id();
      Grade grades[kPerThread];
      for (Grade& grade : grades) grade = kNoGrade;
      // The last i at which the warp's first lane has an item.
      const int last = kUnroll > 1
                           ? kPerThread - 1
                           : min(shift_down(items - 1 - first + lane_id(), stride), kPerThread - 1);
      // grades[i] = ... would move the array out of registers, so each enters at the front.
#pragma unroll kUnroll
      for (int i = last; i >= 0; --i) {
        const int item = first + i * stride;
        const Grade grade = grade_at(min(item, items - 1), min(items - item + lane_id(), span));
        for (int j = kPerThread - 1; j > 0; --j) grades[j] = grades[j - 1];
        grades[0] = item < own_items ? grade : kNoGrade;
      }
      if (mask != nullptr) {
        for (int i = 0; i < kPerThread; ++i)
          grades[i] = mask[min(first + i * stride, items - 1)] ? grades[i] : kNoGrade;
      }
      if (counts_below_ > 0) {
        for (const Grade grade : grades) counted_ += grade < counts_below_;
        __syncthreads();  // callers rely on the one that ends keep()
        continue;
      }
      if (may_guess_ && items > 2 * kept(k_) && k_ <= warps * span / 2) guess_limit(grades);
      may_guess_ = false;
      keep(grades, [&](int i) { return row_at(first + i * stride); });
    }
  }

  // A counting sort into the histogram's bins, and a count of lower keys within each. That costs
  // little more for a large k than for a small one.
  __device__ SortedKeys finish() {
    constexpr int kFewKeys = 40, kLargestBin = 192;
    if (count() > kept(k_) && count() + min(count(), kept(k_) + kLargestBin) > capacity())
      trim(bins_, k_, count());
    const int total = count(), found = min(total, k_);
    Key* keys = keys_after(bins_, k_);
    Key* spare = keys + max(total, 2 * kFewKeys);  // clear of what unrolled loads read ahead
    if (total <= kFewKeys) {
      sort_by_counting(keys, total, spare, [&](Key) { return int2{0, total}; });
      return {spare, found};
    }
    Histogram histogram(keys, total, bins_, bins_for(k_));
    const Histogram::Cut cut = histogram.count_up_to(k_);
    const int sorted = cut.before + cut.size;
    if (cut.largest > kLargestBin || spare + sorted > keys + capacity()) {
      if (total > kept(k_)) trim(bins_, k_, total);
      sort_in_place(keys, count());
      return {keys, found};
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < total; i += blockDim.x) {
      const int bin = histogram.bin_of(keys[i]);
      if (bin <= cut.bin) spare[atomicAdd(&bins_[bin], 1)] = keys[i];
    }
    __syncthreads();
    sort_by_counting(spare, sorted, keys, [&](Key key) {
      const int bin = histogram.bin_of(key);
      return int2{bin > 0 ? bins_[bin - 1] : 0, bins_[bin]};
    });
    return {keys, found};
  }

 private:
  // Trimming stops once this few keys are left, the best k among them.
  static constexpr int kept(int k) { return k + k / 16 + 8; }
  static constexpr int bins_for(int k) {
    return Histogram::kFewestBins * (k <= 256 ? 1 : k <= 2048 ? 4 : 8);
  }

  // Room to take several times k between trims, within what leaves the L1 cache half of the
  // multiprocessor's memory; and to sort by counting, within what leaves room for a small table.
  static constexpr int capacity_for(int k, int threads) {
    const int roomy = 2 * kept(k) + std::min(4 * k, 2560) + std::max(2 * threads, 192);
    return std::max({std::min(roomy, 11 << 10), std::min(2 * kept(k) + 192, 22 << 10),
                     kept(k) + std::min(2 * threads, 1024)});
  }

  __device__ int capacity() const { return capacity_for(k_, blockDim.x); }
  __device__ static Key* keys_after(int* bins, int k) {
    return reinterpret_cast<Key*>(bins + bins_for(k));
  }

  __device__ static int& count() {
    __shared__ int value;
    return value;
  }

  // A first limit without storing a key: one that every warp has its share of k grades within.
  __device__ void guess_limit(const Grade (&grades)[kPerThread]) {
    __shared__ Grade of_warp[kWarp];
    Grade lowest = kNoGrade;
    for (const Grade grade : grades) lowest = min(lowest, grade);
    const int warps = blockDim.x / kWarp;
    const Grade own = nth_in_warp(lowest, shift_down(k_ + warps - 1, warps));
    if (lane_id() == 0) of_warp[warp_id()] = own;
    __syncthreads();
    limit_ = min(limit_, make_key(__reduce_max_sync(kAllLanes, of_warp[warp_of_lane()]), ~0u));
  }

  // Stores the keys that are within the limit. While any thread finds no room, the block trims what
  // it has, which lowers the limit, and tries again with what is left.
  template <class RowAt>
  __device__ void keep(const Grade (&grades)[kPerThread], const RowAt& row_at) {
    uint32_t pending = 0;  // bit i: grades[i] is still to be stored
    for (int i = 0; i < kPerThread; ++i) pending |= (grades[i] <= grade_of(limit_)) << i;
    while (__syncthreads_or(!append(pending, grades, row_at)))
      limit_ = min(limit_, trim(bins_, k_, capacity()));
  }

  // Stores the pending keys that are within the limits. Returns false if there was no room for all.
  template <class RowAt>
  __device__ bool append(uint32_t& pending, const Grade (&grades)[kPerThread],
                         const RowAt& row_at) {
    for (; pending != 0; pending &= pending - 1) {
      const int i = __ffs(pending) - 1;
      const Key key = make_key(pick(grades, i), row_at(i));
      if (key < first_ || key > limit_) continue;
      const int place = atomicAdd(&count(), 1);
      if (place >= capacity()) break;
      keys_after(bins_, k_)[place] = key;
    }
    return pending == 0;
  }

  // values[i] by selects, as indexing would move the array out of registers.
  __device__ static Grade pick(const Grade (&values)[kPerThread], int i) {
    const auto of_two = [&](int pair) { return i & 1 ? values[2 * pair + 1] : values[2 * pair]; };
    const Grade front = i & 2 ? of_two(1) : of_two(0), back = i & 2 ? of_two(3) : of_two(2);
    return i & 4 ? back : front;
  }

  // Drops all but the best k to kept(k) keys. Returns the limit that those are within.
  __device__ __noinline__ static Key trim(int* bins, int k, int total) {
    constexpr int kTogether = 4;
    __builtin_assume(__isShared(bins));
    Key* keys = keys_after(bins, k);
    Histogram histogram(keys, total, bins, bins_for(k));
    for (int before = 0;;) {
      const Histogram::Cut cut = histogram.count_up_to(k - before);
      before += cut.before;
      if (!histogram.zoom(cut.bin) || before + cut.size <= kept(k)) break;
    }
    const Key limit = histogram.last_key();
    if (threadIdx.x == 0) count() = 0;
    // In place: a round writes only where it, or an earlier round, has read.
    int end = 0;
    for (int round = 0; round < total; round += kTogether * blockDim.x) {
      Key own[kTogether];
      int passing = 0;
      for (int i = 0; i < kTogether; ++i) {
        const int index = round + i * blockDim.x + threadIdx.x;
        own[i] = index < total ? keys[index] : kNoKey;
        passing += own[i] <= limit;
      }
      __syncthreads();
      const int through = sum_through_lane(passing);
      const int base = lane_id() == kWarp - 1 ? atomicAdd(&count(), through) : 0;
      end = __shfl_sync(kAllLanes, base, kWarp - 1) + through - passing;
      for (const Key key : own) {
        if (key <= limit) keys[end++] = key;
      }
    }
    // Only overlapping lists, which repeat keys, can leave too many.
    if (__syncthreads_or(end > kept(k))) {
      if (threadIdx.x == 0) count() = kept(k);
      __syncthreads();
    }
    return limit;
  }

  int* bins_;  // the keys follow them
  int k_;
  Key first_;
  Key limit_;
  bool may_guess_;
  Grade counts_below_ = 0;
  unsigned counted_ = 0;
};

}  // namespace torchpq::cuda
