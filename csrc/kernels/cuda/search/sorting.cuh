// Sorts keys by a whole block. Both sorts end with a barrier.
#pragma once

#include "kernels/cuda/keys.cuh"

namespace torchpq::cuda {

struct SortedKeys {
  const Key* keys;
  int count;

  __device__ Key at(int64_t place) const { return place < count ? keys[place] : kNoKey; }
};

// For keys that are in order but within short runs; run_of(key) is the first and last-plus-one
// place of its run. Each key goes where the count of lower ones puts it.
template <class RunOf>
__device__ void sort_by_counting(const Key* keys, int count, Key* sorted, const RunOf& run_of) {
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Key own = keys[index];
    const int2 run = run_of(own);
    int place = run.x;
#pragma unroll 4
    for (int i = run.x; i < run.y; ++i) place += i < index ? keys[i] <= own : keys[i] < own;
    sorted[place] = own;
  }
  __syncthreads();
}

// Bitonic sort in its all-ascending form, which takes any count without padding.
template <class Index>
__device__ void sort_in_place(Key* keys, Index count) {
  __syncthreads();
  for (Index run = 1; run < count; run *= 2) {
    const Index pairs = (count + 2 * run - 1) / 2 & -run;
    for (Index stride = run, partner = 2 * run - 1; stride > 0; partner = stride /= 2) {
#pragma unroll 1
      for (Index pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        const Index low = 2 * pair - (pair & (stride - 1)), high = low ^ partner;
        if (high < count) {
          const Key first = keys[low], second = keys[high];
          if (second < first) keys[low] = second, keys[high] = first;
        }
      }
      __syncthreads();
    }
  }
}

}  // namespace torchpq::cuda
