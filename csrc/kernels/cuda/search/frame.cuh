// The centre and scale in which float rows and queries are rounded to float16. Any choice gives
// right answers; a good one gives a tight bound.
#pragma once

#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/search/scorers.cuh"
#include "kernels/cuda/search/workspace.cuh"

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
  float* centre;  // (positions), zero at padding
  float* spread;  // (positions): the largest sampled distance from the centre
  float* scale;   // one power of two, written by prepare_pairs

  // Each warp works the scale out for itself. It leaves queries 256 times the rows' range.
  __device__ float find_scale() const {
    float largest = 0;
    for (int i = lane_id(); i < positions; i += kWarp) largest = fmaxf(largest, spread[i]);
    return scale_to(max_over_warp(largest), 8);
  }
};

Frame measure_frame(CudaContext& context, const Sample& sample, const Padding& padding);

// Merit is query . row - |row|^2 / 2 for l2. For ip it is query . row, moved by the rounding error,
// with queries scaled to length kQueryLength. product_scan.cuh describes the interface.
//   l2 terms: the narrowed query's squared length and length, the scale and its inverse
//   ip terms: the product with centroid and centre, its rounding error, and the score of merit 1
struct FloatBound {
  using Sum = float;
  static constexpr float kNever = -1e30f, kNoRow = NAN;
  static constexpr float kQueryLength = 256;

  Metric metric;
  Rounding rounding;

  // A row that is not finite as float16 gets NaN: always a candidate, never in the sample.
  __device__ float row_term(float squared_length, bool sample) const {
    const float finite_or_nan = fmaf(squared_length, 0.f, squared_length);
    if (metric == Metric::kL2) return -0.5f * finite_or_nan;
    const float relative =
        kQueryLength * 2 * (Rounding::kElement + rounding.sum) + rounding.underflow;
    const float error =
        fmaf(quick_sqrt(finite_or_nan), relative, kQueryLength * rounding.underflow);
    return sample ? -error : error;
  }

  __device__ static float merit(float product, float row_term) { return product + row_term; }

  __device__ float start(float4 terms, Grade threshold) const {
    if (threshold == kNoGrade) return -kNever;
    const float cost = cost_of_grade(threshold);
    float start;
    if (metric == Metric::kL2) {
      const float distance = (quick_sqrt(cost) + kUnderflowingDistance) * terms.z;
      start = 0.5f * (rounding.largest_estimate(terms.y, distance) - terms.x);
    } else {
      start = (cost + terms.x + terms.y) / terms.z;
      start += 2 * rounding.sum * fabsf(start);
    }
    return fmaxf(fminf(start, -kNever), kNever);
  }

  __device__ Grade grade(float4 terms, float merit) const {
    if (metric == Metric::kIp) return grade_of_cost(terms.y - fmaf(merit, terms.z, terms.x));
    const float estimate = terms.x - 2 * merit;
    const float distance =
        rounding.largest_distance(terms.y, estimate) * terms.w + kUnderflowingDistance;
    return grade_of_cost(distance * distance);
  }
};

// Narrows the batch's queries and fills in their terms for FloatBound. A query that float16 or the
// bound cannot hold is marked as overflowed.
void prepare_pairs(CudaContext& context, const Problem& batch, const Workspace& workspace,
                   const FloatQueries& queries, int64_t first_query, const Frame& frame);

}  // namespace torchpq::cuda
