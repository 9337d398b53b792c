// Small device-side tools: thread indices, sums over lanes, and loads of four floats.
#pragma once

#include <cfloat>

#include "kernels/cuda/launch.cuh"

namespace torchpq::cuda {

__device__ inline int lane_id() { return threadIdx.x % kWarp; }
__device__ inline int warp_id() { return threadIdx.x / kWarp; }
__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

// Divides by a power of two that is not known at compile time.
template <class T>
__device__ T shift_down(T value, int power) {
  return value >> (__ffs(power) - 1);
}

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(128) uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A value that all lanes share. Once told, the compiler keeps it out of each lane's registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The sum over each aligned group of `lanes` lanes, a power of two. The whole warp must call it.
template <class T>
__device__ T sum_over_lanes(T value, int lanes) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step >= lanes) break;
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

template <int kLanes>
__device__ float max_over_lanes(float value) {
  for (int step = 1; step < kLanes; step *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The sum over this lane and those before it.
template <class T>
__device__ T sum_through_lane(T value) {
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_id() >= step) value += earlier;
  }
  return value;
}

struct BlockSums {
  int64_t through;  // this thread and those before it
  int64_t total;
};

// By a whole block.
__device__ inline BlockSums sum_through_thread(int64_t value) {
  __shared__ int64_t of_warp[kWarp];
  const int64_t through = sum_through_lane(value);
  __syncthreads();
  if (lane_id() == kWarp - 1) of_warp[warp_id()] = through;
  __syncthreads();
  const int64_t sum = lane_id() < blockDim.x / kWarp ? of_warp[lane_id()] : 0,
                through_warp = sum_through_lane(sum);
  return {through + __shfl_sync(kAllLanes, through_warp - sum, warp_id()),
          __shfl_sync(kAllLanes, through_warp, kWarp - 1)};
}

// For values that are not negative, and whose order is therefore that of their bits. NaN wins.
__device__ inline float max_over_warp(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
}

__device__ inline void prefetch_line(const void* address) {
  asm("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm("prefetch.global.L2 [%0];" ::"l"(address));
}

// Sends for the start of a row that other lanes will read.
__device__ inline void prefetch_row(const void* row, uint32_t bytes) {
  for (uint32_t byte = 0; byte < min(bytes, 1024u); byte += 128)
    prefetch_to_l2(static_cast<const char*>(row) + byte);
}

// For data that is read once, so that it does not push a table out of the L1 cache.
__device__ inline uint4 load_past_l1(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Division of a non-negative int by a divisor that is fixed on the host.
class Divider {
 public:
  explicit Divider(int64_t divisor) : magic_((uint64_t{1} << 63) / divisor + 1) {}
  __device__ int divide(int value) const {
    return static_cast<int>(__umul64hi(2u * static_cast<uint32_t>(value), magic_));
  }

 private:
  uint64_t magic_;
};

// Elements that one instruction loads.
template <class T, int kWidth>
struct alignas(kWidth * sizeof(T)) Piece {
  T values[kWidth];

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
};

template <class T>
using Four = Piece<T, 4>;

template <int kWidth, class T>
__device__ Piece<T, kWidth> load_piece(const T* data) {
  return *reinterpret_cast<const Piece<T, kWidth>*>(data);
}

// Whether rows of `width` elements from `data` can be read as Fours. Null data can.
template <class T>
bool in_fours(const T* data, int64_t width) {
  return width % 4 == 0 && aligned(data, sizeof(Four<T>));
}

// Calls body with the width of a Piece, 4 or 1, as a compile-time constant.
template <class Body>
__device__ auto with_width(bool fours, const Body& body) {
  if (fours) return body(std::integral_constant<int, 4>{});
  return body(std::integral_constant<int, 1>{});
}

// Calls body with the first of the sizes that reaches `wanted`, or the last, as a constant.
template <int kSize, int... kLarger, class Body>
__device__ __forceinline__ void with_size(int wanted, const Body& body) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (wanted > kSize) return with_size<kLarger...>(wanted, body);
  }
  body(std::integral_constant<int, kSize>{});
}

// Elements [first, first + 4) of a row, with zeros past its end.
template <class T>
__device__ Four<T> load_four(const T* row, int first, int width, bool fours) {
  Four<T> four{{T(0.f), T(0.f), T(0.f), T(0.f)}};
  if (fours) {
    if (first < width) four = load_piece<4>(row + first);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < width) four.values[i] = row[first + i];
    }
  }
  return four;
}

// The float at an index, for kernels that read too few to be worth a loop for each dtype.
__device__ inline float load_float(Floats floats, int64_t index) {
  float value;
  with_elements(floats, [&](const auto* data) { value = data[index]; });
  return value;
}

}  // namespace torchpq::cuda
