// The Bound of product_pass.cuh for float rows, and the narrowing of their queries.
#pragma once

#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/scorers.cuh"
#include "kernels/cuda/search/tile_product.cuh"
#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

// Merit is query . row - |row|^2 / 2 for l2. For ip it is query . row, moved by the rounding error,
// with queries scaled to length kQueryLength.
//   l2 terms: the narrowed query's squared length and length, the scale and its inverse
//   ip terms: the product with centroid and centre, its rounding error, and the score of merit 1
struct FloatBound {
  using Sum = float;
  static constexpr Operands kOperands = Operands::kFloat16, kTermOperands = Operands::kBfloat16;
  static constexpr float kLargestStart = 1e30f, kNoMerit = -kLargestStart;
  static constexpr uint32_t kHopelessStart = std::bit_cast<uint32_t>(-kLargestStart);
  static constexpr float kQueryLength = 256;

  Metric metric;
  Rounding rounding;

  __device__ static float squares(uint4 chunk) {
    return add_squares(add_squares(add_squares(add_squares(0, chunk.x), chunk.y), chunk.z),
                       chunk.w);
  }

  // Start and row term join the sums through one bfloat16 product, each as three exact parts:
  // a row is (t0, t1, t2, 0, 1, 1, 1, 0) and a query (1, 1, 1, 0, s0, s1, s2, 0).
  // A row that is not finite as float16 gets NaN: always a candidate, never in the sample.
  __device__ uint4 row_term(float squares, bool real, bool sample) const {
    const float finite_or_nan = fmaf(squares, 0.f, squares);
    const float relative =
        kQueryLength * 2 * (Rounding::kElement + rounding.sum) + rounding.underflow;
    const float error =
        fmaf(quick_sqrt(finite_or_nan), relative, kQueryLength * rounding.underflow);
    const float term = metric == Metric::kL2 ? -0.5f * finite_or_nan : sample ? -error : error;
    const uint2 parts = split(real ? term : NAN);
    return {parts.x, parts.y, kOnes.x, kOnes.y};
  }

  __device__ static uint4 query_term(uint32_t start) {
    const uint2 parts = split(__uint_as_float(start));
    return {kOnes.x, kOnes.y, parts.x, parts.y};
  }

  __device__ uint32_t start(float4 terms, Grade threshold) const {
    const float cost = cost_of_grade(threshold);  // NaN for none, which admits every row below
    float start;
    if (metric == Metric::kL2) {
      const float distance = (quick_sqrt(cost) + kUnderflowingDistance) * terms.z;
      start = 0.5f * (rounding.largest_estimate(terms.y, distance) - terms.x);
    } else {
      start = (cost + terms.x + terms.y) / terms.z;
      start += 2 * rounding.sum * fabsf(start);
    }
    return clamped(start);
  }

  // Merit is then minus half the squared distance, or the whole product.
  __device__ static uint32_t sample_start(Metric metric, float4 terms) {
    return clamped(metric == Metric::kL2 ? -0.5f * terms.x : terms.x / terms.z);
  }

  __device__ static Grade sample_grade(float merit) { return grade_of_cost(-merit); }

  __device__ Grade threshold(float4 terms, Grade sampled) const {
    const float loss = cost_of_grade(sampled);
    if (metric == Metric::kIp)
      return grade_of_cost(fmaf(loss, terms.z, terms.y + 2 * rounding.sum * fabsf(terms.x)));
    const float distance =
        rounding.largest_distance(terms.y, 2 * loss) * terms.w + kUnderflowingDistance;
    return grade_of_cost(distance * distance);
  }

 private:
  static constexpr uint2 kOnes = {0x3f803f80, 0x3f80};

  __device__ static uint32_t clamped(float start) {
    return __float_as_uint(fmaxf(fminf(start, kLargestStart), -kLargestStart));
  }

  __device__ static uint2 split(float value) {
    const auto head = [](float of) { return __float_as_uint(of) & 0xffff0000; };
    const float rest = value - __uint_as_float(head(value)),
                last = rest - __uint_as_float(head(rest));
    return {head(rest) | head(value) >> 16, head(last) >> 16};
  }
};

// Narrows the batch's queries and enters their pairs. A query that float16 or the bound cannot hold
// is marked as overflowed.
void prepare_pairs(CudaContext& context, const Problem& batch, const Workspace& workspace,
                   const FloatQueries& queries, int64_t first_query, const Frame& frame);

}  // namespace torchpq::cuda
