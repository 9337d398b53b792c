// A block's histogram of keys in shared memory, over the range that they span. For Hamming keys its
// bins are distances, subdivided by row. Every method is called by the whole block.
#pragma once

#include "kernels/cuda/keys.cuh"

namespace torchpq::cuda {

// The lane's warp, for arrays with an entry a warp that are then reduced across lanes.
__device__ inline int warp_of_lane() { return lane_id() & (blockDim.x / kWarp - 1); }

class Histogram {
 public:
  static constexpr int kFewestBins = 256;

  // The bin that holds a wanted key.
  struct Cut {
    int bin, before, size;
    int largest;  // the size of the largest bin up to this one
  };

  // `size` is a power of two, kFewestBins or more.
  __device__ Histogram(const Key* keys, int count, int* bins, int size)
      : keys_(keys), count_(count), bins_(bins), size_(size) {
    uint4 range{~0u, ~0u, 0, 0};
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const Grade grade = grade_of(keys[i]), row = row_of(keys[i]);
      range = {min(range.x, grade), min(range.y, row), max(range.z, grade), max(range.w, row)};
    }
    range = over_warp(range);
    if (lane_id() == 0) shared().ranges[warp_id()] = range;
    clear();
    range = over_warp(shared().ranges[warp_of_lane()]);
    first_grade_ = range.x;
    first_row_ = range.y;
    row_bits_ = 32 - __clz(range.w - range.y);
    set_span(offset_of(make_key(range.z, range.w)));
  }

  // Counts the keys in range and finds the n-th, from 1, or else the last. Bins up to it are left
  // holding the number of keys before it.
  __device__ Cut count_up_to(int n) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count_; i += blockDim.x) {
      if (offset_of(keys_[i]) - low_ <= span_) atomicAdd(&bins_[bin_of(keys_[i])], 1);
    }
    __syncthreads();
    if (warp_id() == 0) sum_bins(min(n, count_));
    __syncthreads();
    return shared().cut;
  }

  // Narrows the range to one bin. Returns false if that cannot be divided further.
  __device__ bool zoom(int bin) {
    const bool divisible = shift_ > 0;
    const Key skipped = Key{static_cast<unsigned>(bin)} << shift_;
    low_ += skipped;
    set_span(min(span_ - skipped, (Key{1} << shift_) - 1));
    clear();
    return divisible;
  }

  // No key up to the end of the range is above this one, and no later key below it.
  __device__ Key last_key() const {
    const Key offset = low_ + span_, grades = offset >> row_bits_;
    return make_key(
        first_grade_ + static_cast<Grade>(grades),
        static_cast<uint32_t>(min(first_row_ + offset - (grades << row_bits_), Key{~0u})));
  }

  __device__ int bin_of(Key key) const {
    return static_cast<int>((offset_of(key) - low_) >> shift_);
  }

 private:
  struct Shared {
    uint4 ranges[kWarp];
    Cut cut;
  };

  __device__ static Shared& shared() {
    __shared__ Shared state;
    return state;
  }

  __device__ static uint4 over_warp(uint4 range) {
    return {__reduce_min_sync(kAllLanes, range.x), __reduce_min_sync(kAllLanes, range.y),
            __reduce_max_sync(kAllLanes, range.z), __reduce_max_sync(kAllLanes, range.w)};
  }

  __device__ void clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < size_ / 4; i += blockDim.x)
      reinterpret_cast<int4*>(bins_)[i] = {};
    __syncthreads();
  }

  // By one warp, as far as the n-th key.
  __device__ void sum_bins(int n) const {
    constexpr int kPerLane = kFewestBins / kWarp;
    struct alignas(16) LaneBins {
      int sizes[kPerLane];
    };
    Cut cut{};
#pragma unroll 1
    for (int earlier = 0, bin = lane_id() * kPerLane; earlier < n; bin += kFewestBins) {
      LaneBins own = reinterpret_cast<LaneBins&>(bins_[bin]);
      int sum = 0;
      for (const int size : own.sizes) sum += size;
      const int through = earlier + sum_through_lane(sum);
      for (int i = 0, before = through - sum; i < kPerLane; ++i) {
        const int size = own.sizes[i];
        if (before < n) cut = {bin + i, before, size, max(cut.largest, size)};
        own.sizes[i] = before;
        before += size;
      }
      reinterpret_cast<LaneBins&>(bins_[bin]) = own;
      cut.largest = __reduce_max_sync(kAllLanes, cut.largest);
      if (through - sum < n && through >= n) shared().cut = cut;
      earlier = __shfl_sync(kAllLanes, through, kWarp - 1);
    }
  }

  // Keys in the same order, without the bits that all rows share.
  __device__ Key offset_of(Key key) const {
    return Key{grade_of(key) - first_grade_} << row_bits_ | (row_of(key) - first_row_);
  }

  __device__ void set_span(Key span) {
    span_ = span;
    shift_ = max(0, 64 - __clzll(span) - (__ffs(size_) - 1));
  }

  const Key* keys_;
  int count_;
  int* bins_;
  int size_;
  Grade first_grade_;
  uint32_t first_row_;
  int row_bits_;
  Key low_ = 0, span_;  // of offsets
  int shift_;
};

}  // namespace torchpq::cuda
