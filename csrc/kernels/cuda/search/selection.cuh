// One block's running top k: keys that beat a limit gather in shared memory, and a histogram lowers
// the limit whenever they crowd it. Every method is called by the whole block.
#pragma once

#include "kernels/cuda/keys.cuh"

namespace torchpq::cuda {

// Bitonic sort in its all-ascending form, which takes any count without padding.
template <class Index>
__device__ void sort_keys(Key* keys, Index count) {
  // Strides up to kWarp keep a warp within its own keys.
  const auto wait_for = [](Index stride) { stride > kWarp ? __syncthreads() : __syncwarp(); };
  __syncthreads();
  for (Index run = 1; run < count; run *= 2) {
    wait_for(run);
    for (Index stride = run; stride > 0; stride /= 2) {
      for (Index pair = threadIdx.x;; pair += blockDim.x) {
        const Index low = 2 * pair - (pair & (stride - 1));
        if (low >= count) break;
        const Index high = low ^ (stride == run ? 2 * run - 1 : stride);
        if (high >= count) continue;
        const Key first = keys[low], second = keys[high];
        if (second < first) keys[low] = second, keys[high] = first;
      }
      wait_for(stride);
    }
  }
  __syncthreads();
}

class Selection {
 public:
  static constexpr int kPerThread = 4;  // keys that a thread may offer between barriers

  // Trimming stops once this few keys are left, the best k among them.
  static constexpr int kept(int k) { return k + k / 8 + 8; }
  static constexpr int crowd(int k) { return kept(k) + k / 4 + 128; }
  static constexpr int shared_bytes(int k, int threads, int lanes = 1) {
    return (crowd(k) + kPerThread * threads / lanes) * static_cast<int>(sizeof(Key));
  }

  // Keeps the best k keys from `first` on whose grade is at most `worst`.
  __device__ Selection(Key* keys, int k, Key first = 0, Grade worst = kNoGrade)
      : keys_(keys), k_(k), first_(first), limit_(make_key(min(worst, kNoGrade - 1), ~0u)) {
    __syncthreads();
    if (threadIdx.x == 0) shared().count = 0;
    __syncthreads();
  }

  // Offers key_at(i) for i in [0, count). Whole warps call key_at, `lanes` lanes to each i.
  template <class KeyAt>
  __device__ void offer(int64_t count, int lanes, const KeyAt& key_at) {
    const int stride = shift_down(blockDim.x, lanes), own = shift_down(threadIdx.x, lanes);
    const int warp_first = shift_down(threadIdx.x - lane_id(), lanes);
    const bool leads = (threadIdx.x & (lanes - 1)) == 0;
    for (int64_t round = 0; round < count; round += kPerThread * stride) {
      Key keys[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int64_t first = round + i * stride;
        keys[i] = kNoKey;
        if (first + warp_first < count) keys[i] = key_at(min(first + own, count - 1));
        if (!leads || first + own >= count) keys[i] = kNoKey;
      }
      if (__syncthreads_or(append(keys, INT32_MAX) > crowd(k_))) trim();
    }
  }

  // The number of keys left, at most kept(k), in no order.
  __device__ int gather() {
    if (shared().count > kept(k_)) trim();
    return min(shared().count, kept(k_));
  }

  // The number of best keys, at most k, now in order.
  __device__ int finish() {
    const int count = gather();
    sort_keys(keys_, count);
    return min(count, k_);
  }

 private:
  static constexpr int kBinBits = 8, kBins = 1 << kBinBits, kBinsPerLane = kBins / kWarp;

  struct Shared {
    alignas(16) int bins[kBins];
    Grade lowest[kWarp], highest[kWarp];
    int count;
  };

  __device__ static Shared& shared() {
    __shared__ Shared state;
    return state;
  }

  // Stores the keys that pass, with one atomic a warp. Returns the count after this warp's keys.
  __device__ int append(const Key (&keys)[kPerThread], int room) {
    unsigned passing[kPerThread];
    int added = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      passing[i] = __ballot_sync(kAllLanes, keys[i] >= first_ && keys[i] <= limit_);
      added += __popc(passing[i]);
    }
    if (added == 0) return 0;
    int next = __shfl_sync(kAllLanes, lane_id() == 0 ? atomicAdd(&shared().count, added) : 0, 0);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int place = next + __popc(passing[i] & ((1u << lane_id()) - 1));
      if ((passing[i] >> lane_id() & 1) && place < room) keys_[place] = keys[i];
      next += __popc(passing[i]);
    }
    return next;
  }

  __device__ void trim() {
    const int count = shared().count;
    limit_ = min(limit_, find_limit(count));
    if (threadIdx.x == 0) shared().count = 0;
    // In place: a round writes only where it, or an earlier round, has read.
    int total = 0;
    for (int round = 0; round < count; round += kPerThread * blockDim.x) {
      Key keys[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int index = round + i * blockDim.x + threadIdx.x;
        keys[i] = index < count ? keys_[index] : kNoKey;
      }
      __syncthreads();
      total = max(total, append(keys, kept(k_)));
    }
    // Only overlapping lists, which repeat keys, can leave too many.
    if (__syncthreads_or(total > kept(k_))) {
      if (threadIdx.x == 0) shared().count = kept(k_);
      __syncthreads();
    }
  }

  // A limit that passes between k and kept(k) keys: radix selection over the keys' own range.
  __device__ Key find_limit(int count) const {
    Shared& state = shared();
    Grade lowest = kNoGrade, highest = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      lowest = min(lowest, grade_of(keys_[i]));
      highest = max(highest, grade_of(keys_[i]));
    }
    lowest = __reduce_min_sync(kAllLanes, lowest);
    highest = __reduce_max_sync(kAllLanes, highest);
    if (lane_id() == 0) state.lowest[warp_id()] = lowest, state.highest[warp_id()] = highest;
    clear_bins();
    const int warp = min(lane_id(), static_cast<int>(blockDim.x) / kWarp - 1);
    Key low = make_key(__reduce_min_sync(kAllLanes, state.lowest[warp]), 0);
    Key span = make_key(__reduce_max_sync(kAllLanes, state.highest[warp]), ~0u) - low;

    for (int below = 0;;) {
      const int shift = max(0, 64 - __clzll(span) - kBinBits);
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const Key offset = keys_[i] - low;
        if (offset <= span && keys_[i] >= low) atomicAdd(&state.bins[offset >> shift], 1);
      }
      __syncthreads();
      const Bin bin = bin_holding(k_ - below);
      below += bin.before;
      const Key skipped = Key{static_cast<unsigned>(bin.index)} << shift;
      low += skipped;
      span = min(span - skipped, (Key{1} << shift) - 1);
      if (below + bin.size <= kept(k_) || shift == 0) return low + span;
      __syncthreads();
      clear_bins();
    }
  }

  __device__ static void clear_bins() {
    for (int i = threadIdx.x; i < kBins; i += blockDim.x) shared().bins[i] = 0;
    __syncthreads();
  }

  struct Bin {
    int index, before, size;
  };

  // The bin of the n-th counted key, from 1. Each warp works it out for itself.
  __device__ static Bin bin_holding(int n) {
    const auto* own = reinterpret_cast<const int4*>(shared().bins) + 2 * lane_id();
    const int4 front = own[0], back = own[1];
    const int sizes[kBinsPerLane] = {front.x, front.y, front.z, front.w,
                                     back.x,  back.y,  back.z,  back.w};
    int sum = 0;
    for (const int size : sizes) sum += size;
    int through = sum;
    for (int step = 1; step < kWarp; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane_id() >= step) through += earlier;
    }
    Bin bin{};
    int before = through - sum;
#pragma unroll
    for (int i = 0; i < kBinsPerLane; before += sizes[i++]) {
      if (before < n) bin = {lane_id() * kBinsPerLane + i, before, sizes[i]};
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, through >= n)) - 1;
    return {__shfl_sync(kAllLanes, bin.index, holder), __shfl_sync(kAllLanes, bin.before, holder),
            __shfl_sync(kAllLanes, bin.size, holder)};
  }

  Key* keys_;
  int k_;
  Key first_;
  Key limit_;
};

}  // namespace torchpq::cuda
