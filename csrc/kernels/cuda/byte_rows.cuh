// Rows of bytes, of any width and alignment, as 16-byte chunks.
#pragma once

#include "kernels/cuda/codes.cuh"

namespace torchpq::cuda {

class ByteRows {
 public:
  ByteRows(const uint8_t* data, int64_t rows, int64_t bytes)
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

}  // namespace torchpq::cuda
