// The centre and scale in which float rows and queries are rounded to float16. Any choice gives
// right answers; a good one gives a tight bound.
#pragma once

#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/search/plan.cuh"
#include "kernels/cuda/search/zones.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {

// Narrowed vectors pad each run of `width` dimensions to `padded_width`, and the whole to steps.
struct Padding {
  int dim;
  int width;
  int padded_width;
  Divider by_padded_width;

  Padding(int dim, int width, int padded_width)
      : dim(dim), width(width), padded_width(padded_width), by_padded_width(padded_width) {}

  int64_t steps() const {
    return ceil_div<int64_t>(int64_t{ceil_div(dim, width)} * padded_width,
                             kStepBytes / sizeof(__half));
  }

  // The dimension at a padded position, or -1.
  __device__ int source(int position) const {
    const int run = by_padded_width.divide(position), offset = position - run * padded_width;
    return offset < width && run * width + offset < dim ? run * width + offset : -1;
  }
};

// `count` values of each dimension: a codebook (runs of `width` dimensions) or points (one run).
struct Sample {
  Floats values;
  int64_t count;
  int width;

  __device__ float at(int64_t index, int dim) const {
    return load_float(values, (dim / width * count + index) * width + dim % width);
  }
};

struct Frame {
  Padding padding;
  int positions;
  float* centre;  // (positions), zero at padding; perhaps one for each list
  float* spread;  // (positions): the largest sampled distance from the centre
  float* scale;   // one power of two, written as queries are narrowed
  int centres = 1;

  __device__ const float* centre_of(int list) const {
    return centre + (centres > 1 ? list * positions : 0);
  }

  // Each warp works the scale out for itself. It leaves queries 256 times the rows' range.
  __device__ float find_scale() const {
    float largest = 0;
    for (int i = lane_id(); i < positions; i += kWarp) largest = fmaxf(largest, spread[i]);
    return scale_to(max_over_warp(largest), 8);
  }
};

// Rounds rows to float16 in a frame that has no padding but at its end.
class Narrowing {
 public:
  explicit Narrowing(const Frame& frame) : frame_(frame) {}

  __device__ void open() { scale_ = *frame_.scale; }
  __device__ void enter(int list) { centre_ = frame_.centre_of(list); }

  template <class T>
  __device__ uint4 chunk(Four<T> front, Four<T> back, int index) const {
    const auto* centre = reinterpret_cast<const float4*>(centre_) + 2 * index;
    const uint2 low = narrow(front, __ldg(centre)), high = narrow(back, __ldg(centre + 1));
    return {low.x, low.y, high.x, high.y};
  }

 private:
  template <class T>
  __device__ uint2 narrow(Four<T> x, float4 centre) const {
    return {pack_halves((x[0] - centre.x) * scale_, (x[1] - centre.y) * scale_),
            pack_halves((x[2] - centre.z) * scale_, (x[3] - centre.w) * scale_)};
  }

  Frame frame_;
  const float* centre_ = nullptr;
  float scale_ = 0;
};

// If zones were looked for, it has a centre for each: its leader, less `centroid` unless that is
// null.
Frame measure_frame(CudaContext& context, const Sample& sample, const Padding& padding,
                    const Zones& zones = {}, const float* centroid = nullptr);

// With a centre among the points of each list, which have no centroid to take off.
Frame centred_on_lists(CudaContext& context, const Frame& frame, Floats points, const Lists& lists);

}  // namespace torchpq::cuda
