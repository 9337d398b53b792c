// One query's ranking of all lists. It is never sorted: a run of its best lists is those whose keys
// lie below an end, which a radix selection finds. Every method is called by the whole block.
#pragma once

#include "kernels/cuda/keys.cuh"

namespace torchpq::cuda {

struct Ranking {
  static constexpr int kThreads = 256;              // one for each bin
  static constexpr Key kAll = Key{kNoGrade} << 32;  // the end that leaves out only NaN

  const Grade* grades;
  int lists;

  // Calls body(list) for this thread's share of the lists with keys in [begin, end).
  template <class Body>
  __device__ void for_lists(Key begin, Key end, const Body& body) const {
#pragma unroll 4
    for (int list = threadIdx.x; list < lists; list += kThreads) {
      const Key key = make_key(grades[list], list);
      if (key >= begin && key < end) body(list);
    }
  }

  template <class Weight>
  __device__ int64_t weigh(Key end, const Weight& weight) const {
    int64_t own = 0;
    for_lists(0, end, [&](int list) { own += weight(list); });
    return sum_through_thread(own).total;
  }

  // The end of the shortest run that weighs `wanted`, perhaps with weightless lists after it; kAll
  // if there is none.
  template <class Weight>
  __device__ Key end_at(int64_t wanted, const Weight& weight) const {
    __shared__ unsigned bins[kThreads];
    __shared__ uint2 found;  // the bin that the run ends in, and the weight that it takes of it
    Key begin = 0, end = kAll;
#pragma unroll 1
    for (int shift = 56; wanted > 0; shift -= 8) {
      if (shift > 0 && shift < 32 && lists >> shift == 0) continue;
      bins[threadIdx.x] = 0;
      __syncthreads();
      for_lists(begin, end, [&](int list) {
        if (const unsigned own = weight(list))
          atomicAdd(&bins[make_key(grades[list], list) >> shift & 0xff], own);
      });
      __syncthreads();
      const unsigned own = bins[threadIdx.x];
      const auto [through, total] = sum_through_thread(own);
      if (total < wanted) return kAll;
      const bool ends_here = through >= wanted && through - own < wanted;
      if (ends_here) found = {threadIdx.x, static_cast<unsigned>(wanted - (through - own))};
      const bool takes_all = __syncthreads_or(ends_here && through == wanted);
      begin += Key{found.x} << shift;
      end = min(begin + ((Key{1} << shift) - 1), kAll - 1) + 1;
      if (takes_all || shift == 0) return end;
      wanted = found.y;
    }
    return 0;
  }
};

}  // namespace torchpq::cuda
