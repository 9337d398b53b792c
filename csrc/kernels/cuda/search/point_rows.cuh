// Narrows uncompressed points for the tensor cores.
#pragma once

#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

// The Rows of product_pass.cuh.
class PointRows {
 public:
  PointRows(Floats points, const Frame& frame)
      : points_(points),
        dim_(frame.padding.dim),
        centre_(frame.centre),
        scale_source_(frame.scale) {
    with_elements(points, [&](const auto* data) { fours_ = in_fours(data, dim_); });
  }

  __device__ void open() { scale_ = *scale_source_; }
  __device__ void share_table(uint4*) {}
  __device__ void prefetch(int) const {}

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    with_elements(points_, [&]<class T>(const T* points) {
      with_width(fours_, [&](auto width) { body(Decoder<T, width == 4>{*this, points}); });
    });
  }

 private:
  template <class T, bool kFours>
  struct Decoder {
    struct Fetched {
      Four<T> front, back;
    };

    const PointRows& rows;
    const T* points;

    __device__ Fetched fetch(int row, int chunk) const {
      const T* point = points + int64_t{row} * rows.dim_;
      return {load_four(point, 8 * chunk, rows.dim_, kFours),
              load_four(point, 8 * chunk + 4, rows.dim_, kFours)};
    }

    __device__ uint4 decode(Fetched fetched, int chunk) const {
      const auto* centre = reinterpret_cast<const float4*>(rows.centre_) + 2 * chunk;
      const uint2 front = narrow(fetched.front, __ldg(centre)),
                  back = narrow(fetched.back, __ldg(centre + 1));
      return {front.x, front.y, back.x, back.y};
    }

    __device__ uint2 narrow(Four<T> x, float4 centre) const {
      const float scale = rows.scale_;
      return {pack_halves((x[0] - centre.x) * scale, (x[1] - centre.y) * scale),
              pack_halves((x[2] - centre.z) * scale, (x[3] - centre.w) * scale)};
    }
  };

  Floats points_;
  int dim_;
  bool fours_;
  const float* centre_;
  const float* scale_source_;
  float scale_ = 0;
};

}  // namespace torchpq::cuda
