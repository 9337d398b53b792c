// Reduces each row of a matrix at memory bandwidth. A short row takes a few lanes, a long one a
// block, and a few huge rows take many blocks each and a second launch.
//
// A Reduction is a value type whose default is the identity:
//   Span                       a thread's state, given elements and Vectors in rising order through
//                              add(value, index), and finished by at(index of the span's start)
//   void merge(Reduction other)
//   void write(Output, int64_t row)
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

constexpr int kVectorsInFlight = 4;
constexpr int kMostRowThreads = 1024;

template <class T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// Adds elements [begin, begin + count) of a row, shared among `threads` threads.
template <class Reduction, class T>
__device__ Reduction reduce_span(const T* row, int64_t begin, int count, int thread, int threads) {
  constexpr int kSize = Vector<T>::kSize;
  const T* data = row + begin;
  const int head =
      min(count, static_cast<int>(-reinterpret_cast<uintptr_t>(data) % 16 / sizeof(T)));
  const int vectors = (count - head) / kSize;
  const auto* body = reinterpret_cast<const uint4*>(data + head);
  typename Reduction::Span span;
  for (int i = thread; i < head; i += threads) span.add(data[i], i);
  for (int first = thread; first < vectors; first += kVectorsInFlight * threads) {
    uint4 loaded[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      if (first + i * threads < vectors) loaded[i] = __ldg(body + first + i * threads);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      if (first + i * threads >= vectors) break;
      span.add(reinterpret_cast<const Vector<T>&>(loaded[i]), head + (first + i * threads) * kSize);
    }
  }
  for (int i = head + vectors * kSize + thread; i < count; i += threads) span.add(data[i], i);
  return span.at(begin);
}

template <class Reduction>
__device__ Reduction merge_over_lanes(Reduction own, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    uint32_t words[sizeof(Reduction) / 4];
    memcpy(words, &own, sizeof(own));
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, step);
    Reduction other;
    memcpy(&other, words, sizeof(other));
    own.merge(other);
  }
  return own;
}

template <class Reduction, class T>
__global__ void reduce_short_rows_kernel(const T* x, int64_t rows, int width, int lanes,
                                         typename Reduction::Output output) {
  const int64_t row = shift_down(grid_thread(), lanes);
  const int lane = threadIdx.x & (lanes - 1);
  const Reduction whole = merge_over_lanes(
      reduce_span<Reduction>(x + row * width, 0, row < rows ? width : 0, lane, lanes), lanes);
  if (row < rows && lane == 0) whole.write(output, row);
}

// The result is in the first warp.
template <class Reduction>
__device__ Reduction merge_over_block(Reduction own) {
  __shared__ __align__(16) char memory[kWarp * sizeof(Reduction)];
  auto* of_warp = reinterpret_cast<Reduction*>(memory);
  own = merge_over_lanes(own, kWarp);
  if (lane_id() == 0) of_warp[warp_id()] = own;
  __syncthreads();
  if (warp_id() > 0) return own;
  const int warps = blockDim.x / kWarp;
  return merge_over_lanes(of_warp[lane_id() & (warps - 1)], warps);
}

template <class Reduction, class T>
__global__ void __launch_bounds__(kMostRowThreads)
    reduce_long_rows_kernel(const T* x, int64_t width, int parts, int part_width,
                            Reduction* partial, typename Reduction::Output output) {
  const int64_t row = blockIdx.x / parts, begin = int64_t{blockIdx.x % parts} * part_width;
  const int count = static_cast<int>(min(width - begin, int64_t{part_width}));
  const Reduction part = merge_over_block(
      reduce_span<Reduction>(x + row * width, begin, count, threadIdx.x, blockDim.x));
  if (threadIdx.x != 0) return;
  if (parts == 1)
    part.write(output, row);
  else
    partial[blockIdx.x] = part;
}

template <class Reduction>
__global__ void __launch_bounds__(kMostRowThreads)
    merge_row_parts_kernel(const Reduction* partial, int parts, typename Reduction::Output output) {
  Reduction own;
  for (int i = threadIdx.x; i < parts; i += blockDim.x)
    own.merge(partial[int64_t{blockIdx.x} * parts + i]);
  own = blockDim.x == kWarp ? merge_over_lanes(own, kWarp) : merge_over_block(own);
  if (threadIdx.x == 0) own.write(output, blockIdx.x);
}

template <class Reduction, class T>
void reduce_rows(CudaContext& context, const T* x, int64_t rows, int64_t width,
                 typename Reduction::Output output) {
  constexpr int64_t kThreadWidth = kVectorsInFlight * Vector<T>::kSize;
  const int64_t resident_threads = 2048 * Device::current().processors;
  // The threads that a row can keep busy, and those that it takes to fill the device many times.
  const int64_t usable = ceil_div(width, kThreadWidth),
                needed = ceil_div(8 * resident_threads, rows);
  if (usable <= kWarp || (usable <= 8 * kWarp && needed <= kWarp)) {
    const int lanes = power_of_two(usable, 1, kWarp);
    return launch(context, reduce_short_rows_kernel<Reduction, T>, thread_each(rows * lanes), x,
                  rows, static_cast<int>(width), lanes, output);
  }
  // A second launch costs what one multiprocessor takes to read about this much.
  constexpr int64_t kSplitBytes = 96 << 10, kLongestPart = 1 << 18;
  const bool splits =
      width * sizeof(T) > kSplitBytes && (needed > kMostRowThreads || width > kLongestPart);
  const int threads = splits ? 256
                             : power_of_two(std::min(usable, std::max<int64_t>(needed, 256)),
                                            2 * kWarp, kMostRowThreads);
  const int64_t rounds =
      std::clamp<int64_t>(usable / needed, rows * usable > resident_threads / 2 ? 2 : 1,
                          kLongestPart / (threads * kThreadWidth));
  const int64_t part_width = splits ? rounds * threads * kThreadWidth : width;
  const int parts = static_cast<int>(ceil_div(width, part_width));
  Reduction* partial = parts > 1 ? context.scratch<Reduction>(rows * parts) : nullptr;
  launch(context, reduce_long_rows_kernel<Reduction, T>, {rows * parts, threads}, x, width, parts,
         static_cast<int>(part_width), partial, output);
  if (parts > 1)
    launch(context, merge_row_parts_kernel<Reduction>,
           {rows, power_of_two(parts / 2, kWarp, kMostRowThreads)}, partial, parts, output);
}

// with_elements, and float64 too.
template <class Body>
void with_any_elements(Floats floats, const Body& body) {
  if (floats.dtype == Dtype::kFloat64) return body(static_cast<const double*>(floats.data));
  with_elements(floats, body);
}

template <class T>
using Widened = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace torchpq::cuda
