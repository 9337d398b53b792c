// Binary codes of any width and alignment as 16-byte chunks, and their part in both scans.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

__device__ inline int count_ones(uint4 a) {
  return __popc(a.x) + __popc(a.y) + __popc(a.z) + __popc(a.w);
}

__device__ inline int count_differences(uint4 a, uint4 b) {
  return count_ones({a.x ^ b.x, a.y ^ b.y, a.z ^ b.z, a.w ^ b.w});
}

// Also the Rows of product_scan.cuh.
class BinaryRows {
 public:
  using Fetched = uint4;

  BinaryRows(const uint8_t* data, int64_t rows, int64_t bytes)
      : data_(data),
        words_(data, rows * bytes),
        bytes_(static_cast<uint32_t>(bytes)),
        alignment_(bytes % 16 == 0 && aligned(data, 16) ? 16
                   : bytes % 8 == 0 && aligned(data, 8) ? 8
                                                        : 1) {}

  __host__ __device__ int chunks() const { return ceil_div<int>(bytes_, 16); }

  __device__ void open(void* = nullptr) { words_.open(); }

  // Zero past the end of the row.
  __device__ uint4 fetch(int64_t row, int chunk) const {
    const int left = static_cast<int>(bytes_) - 16 * chunk;
    const int64_t offset = row * bytes_ + 16 * chunk;
    if (alignment_ == 16)
      return left > 0 ? __ldg(reinterpret_cast<const uint4*>(data_ + offset)) : uint4{};
    if (alignment_ == 8) {
      const auto* halves = reinterpret_cast<const uint2*>(data_ + offset);
      const uint2 front = left > 0 ? __ldg(halves) : uint2{},
                  back = left > 8 ? __ldg(halves + 1) : uint2{};
      return {front.x, front.y, back.x, back.y};
    }
    const auto word = [&](int i) {
      const uint32_t kept = __funnelshift_lc(~0u, 0, 8 * max(0, min(left - 4 * i, 4)));
      return words_.window(8 * (offset + 4 * i)).bits() & kept;
    };
    return {word(0), word(1), word(2), word(3)};
  }

  __device__ uint4 decode(uint4 fetched, int) const { return fetched; }

 private:
  const uint8_t* data_;
  Words words_;
  uint32_t bytes_;
  int alignment_;
};

struct HammingScorer : StatelessScorer {
  BinaryRows queries;
  BinaryRows codes;
  int lanes;

  HammingScorer(const BinaryRows& queries, const BinaryRows& codes)
      : queries(queries), codes(codes), lanes(power_of_two(codes.chunks() / 2, 1, kWarp)) {}

  __device__ void open() { queries.open(), codes.open(); }

  __device__ Grade grade(int64_t query, int64_t, int64_t row) const {
    int distance = 0;
    for (int chunk = threadIdx.x & (lanes - 1); chunk < codes.chunks(); chunk += 2 * lanes) {
      const uint4 front = codes.fetch(row, chunk), back = codes.fetch(row, chunk + lanes);
      distance += count_differences(front, queries.fetch(query, chunk)) +
                  count_differences(back, queries.fetch(query, chunk + lanes));
    }
    return sum_over_lanes(distance, lanes);
  }
};

// The distance is |a| + |b| - 2|a & b|, so merit is 2|a & b| - |b|, and terms.x holds |a|. Nothing
// is rounded, but a start counts twice and so may admit one bit more than the threshold.
struct HammingBound {
  using Sum = int;
  static constexpr int kNever = -(1 << 28), kNoRow = -(1 << 30);

  __device__ int row_term(int ones, bool) const { return -ones; }
  __device__ static int merit(int common, int row_term) { return 2 * common + row_term; }

  __device__ int start(float4 terms, Grade threshold) const {
    return (static_cast<int>(min(threshold, Grade{-kNever})) - __float_as_int(terms.x) + 1) >> 1;
  }

  __device__ Grade grade(float4 terms, int merit) const { return __float_as_int(terms.x) - merit; }
};

}  // namespace torchpq::cuda
