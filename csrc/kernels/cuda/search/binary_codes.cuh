// Binary codes of any width and alignment as 16-byte chunks, and their exact Hamming distances.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

__device__ inline int count_differences(uint4 a, uint4 b) {
  return __popc(a.x ^ b.x) + __popc(a.y ^ b.y) + __popc(a.z ^ b.z) + __popc(a.w ^ b.w);
}

class BinaryCodes {
 public:
  BinaryCodes(const uint8_t* data, int64_t rows, int64_t bytes)
      : data_(data),
        words_(data, rows * bytes),
        bytes_(static_cast<int>(bytes)),
        alignment_(bytes % 16 == 0 && aligned(data, 16) ? 16
                   : bytes % 8 == 0 && aligned(data, 8) ? 8
                                                        : 1) {}

  __host__ __device__ int chunks() const { return ceil_div(bytes_, 16); }
  __host__ __device__ int alignment() const { return alignment_; }

  __device__ void open() { words_.open(); }
  __device__ const uint8_t* row(int64_t index) const { return data_ + index * bytes_; }

  // Zero past the end of the row. kAlignment must not exceed alignment().
  template <int kAlignment>
  __device__ uint4 chunk(int64_t index, int chunk) const {
    const int left = bytes_ - 16 * chunk;
    if (kAlignment == 16)
      return left > 0 ? __ldg(reinterpret_cast<const uint4*>(row(index)) + chunk) : uint4{};
    if (kAlignment == 8) {
      const uint2* halves = reinterpret_cast<const uint2*>(row(index)) + 2 * chunk;
      const uint2 front = left > 0 ? __ldg(halves) : uint2{},
                  back = left > 8 ? __ldg(halves + 1) : uint2{};
      return {front.x, front.y, back.x, back.y};
    }
    const auto word = [&](int i) {
      const uint32_t kept = __funnelshift_lc(~0u, 0, 8 * max(0, min(left - 4 * i, 4)));
      return words_.window(8 * (index * bytes_ + 16 * chunk + 4 * i)) & kept;
    };
    return {word(0), word(1), word(2), word(3)};
  }

 private:
  const uint8_t* data_;
  Words words_;
  int bytes_;
  int alignment_;
};

#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void with_alignment(int alignment, const Body& body) {
  if (alignment == 16) return body(std::integral_constant<int, 16>{});
  if (alignment == 8) return body(std::integral_constant<int, 8>{});
  body(std::integral_constant<int, 1>{});
}

template <int kAlignment>
struct HammingScorer : Scorer {
  BinaryCodes queries;
  BinaryCodes codes;
  int lanes;

  HammingScorer(const BinaryCodes& queries, const BinaryCodes& codes)
      : queries(queries),
        codes(codes),
        lanes(power_of_two(ceil_div(codes.chunks(), 2), 1, kWarp)) {}

  __device__ void open() {
    if (kAlignment == 1) queries.open(), codes.open();
  }

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < codes.chunks(); first += 2 * lanes) {
      const int chunk = first + (threadIdx.x & (lanes - 1));
      const uint4 front = queries.chunk<kAlignment>(query, chunk),
                  back = queries.chunk<kAlignment>(query, chunk + lanes);
      const auto share = [&](uint32_t of) {
        return count_differences(codes.chunk<kAlignment>(of, chunk), front) +
               count_differences(codes.chunk<kAlignment>(of, chunk + lanes), back);
      };
      if (lanes == 1) return share(row);
      total += share_rows(rows, lanes, [&](int holder) {
        return sum_over_lanes(share(__shfl_sync(kAllLanes, row, holder)), lanes);
      });
    }
    return total;
  }
};

}  // namespace torchpq::cuda
