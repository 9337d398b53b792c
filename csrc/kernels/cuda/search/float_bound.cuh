// The Bound of product_pass.cuh for float rows, and the narrowing of their queries.
#pragma once

#include "kernels/cuda/search/float_queries.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/tile_product.cuh"
#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

// With u the narrowed query and r the narrowed row, the tensor cores compute
//
//   l2  merit = start + u.r - |r|^2 / 2,  which is start + (|u|^2 - |u - r|^2) / 2
//   ip  merit = start + u.r + error(r),   where |u| = kQueryLength; the sample takes the error off
//
// The cosine reaches t where the inner product reaches t times the row's length. So its merit is
// that of ip for a cost of 0, less t * length / z. Its queries all have one z.
//
// A pair's terms are
//
//         x                             y                   z                   w
//   l2    |u|^2                         |u|                 the frame's scale   1 / scale
//   ip    query . (centroid + centre)   the rounding of x   the score of u.r=1
struct FloatBound {
  using Sum = float;
  static constexpr Operands kOperands = Operands::kFloat16, kTermOperands = Operands::kBfloat16;
  static constexpr float kLargestStart = 1e30f, kNoMerit = -kLargestStart;
  static constexpr uint32_t kHopelessStart = std::bit_cast<uint32_t>(-kLargestStart);
  static constexpr float kQueryLength = 256;

  Metric metric;
  Rounding rounding;
  const float* lengths;  // (rows), for the cosine alone
  const float* scale;    // the frame's
  bool sample = false;
  const Grade* thresholds = nullptr;

  FloatBound for_pass(const Workspace& workspace, bool is_sample) const {
    return {metric, rounding, lengths, scale, is_sample, workspace.thresholds};
  }

  __device__ static float squares(uint4 chunk) {
    return add_squares(add_squares(add_squares(add_squares(0, chunk.x), chunk.y), chunk.z),
                       chunk.w);
  }

  // Start and row term join the sums through one bfloat16 product, each as three exact parts:
  // a row is (t0, t1, t2, 0, 1, 1, 1, 0) and a query (1, 1, 1, 0, s0, s1, s2, 0).
  // A row that is not finite as float16 gets NaN: always a candidate, never in the sample.
  __device__ uint4 row_term(float squares, int row, bool real) const {
    const float finite_or_nan = fmaf(squares, 0.f, squares);
    const float relative =
        kQueryLength * 2 * (Rounding::kElement + rounding.sum) + rounding.underflow;
    const float error =
        fmaf(quick_sqrt(finite_or_nan), relative, kQueryLength * rounding.underflow);
    if (lengths != nullptr) return cosine_row_term(error, real ? lengths[row] : NAN);
    const float term = metric == Metric::kL2 ? -0.5f * finite_or_nan : sample ? -error : error;
    const uint2 parts = in_three_bfloat16(real ? term : NAN);
    return {parts.x, parts.y, kThreeOnes.x, kThreeOnes.y};
  }

  __device__ uint4 query_term(Entry entry) const {
    const uint2 parts = in_three_bfloat16(__uint_as_float(entry.start));
    if (lengths == nullptr) return {kThreeOnes.x, kThreeOnes.y, parts.x, parts.y};
    const Grade threshold = sample ? kNoGrade : thresholds[max(entry.query, 0)];
    const uint32_t cost = in_two(threshold == kNoGrade ? 0 : cost_of_grade(threshold));
    return {cost, cost << 16 | kThreeOnes.y, parts.x, parts.y | (cost & 0xffff0000)};
  }

  // Lane 4g + t has the sums of rows 8j + 2t and 8j + 2t + 1.
  template <int kSums>
  __device__ void weigh(float (&sums)[kSums], const uint4* row_terms) const {
    if (lengths == nullptr) return;
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      for (int e = 0; e < 2; ++e) {
        const uint4& term = row_terms[2 * (i + lane_id() % 4) + e];
        const float weight =
            __fdividef(1, __uint_as_float(term.x << 16) + __uint_as_float(term.y & 0xffff0000));
        sums[i + e] *= weight;
        sums[i + e + 2] *= weight;
      }
    }
  }

  // The start from which every row that costs `threshold` or less has a merit of at least 0:
  //
  //   l2  |u - r|^2 <= largest estimate    so  start = (largest estimate - |u|^2) / 2
  //   ip  x + z (u.r + error) + y >= -cost  so  start = (cost + x + y) / z
  __device__ uint32_t start(float4 terms, Grade threshold) const {
    const float cost = cost_of_grade(threshold);  // NaN for none, which clamps to the largest start
    float start;
    if (metric == Metric::kL2) {
      const float distance = (quick_sqrt(cost) + kUnderflowingDistance) * terms.z;
      start = 0.5f * (rounding.largest_estimate(terms.y, distance) - terms.x);
    } else {
      start = ((lengths != nullptr ? 0 * cost : cost) + terms.x + terms.y) / terms.z;
      start += 2 * rounding.sum * fabsf(start);  // the start is rounded with the rest of the sum
    }
    return clamped(start);
  }

  // The start that makes a merit -|u - r|^2 / 2, or the whole inner product over z. Those compare
  // across a query's lists.
  __device__ static uint32_t sample_start(Metric metric, float4 terms) {
    return clamped(metric == Metric::kL2 ? -0.5f * terms.x : terms.x / terms.z);
  }

  __device__ static Grade sample_grade(float merit) { return grade_of_cost(-merit); }

  // The way back from a sampled merit to a cost, rounded up: the sampled row is within it.
  __device__ Grade threshold(float4 terms, Grade sampled) const {
    const float loss = cost_of_grade(sampled);
    if (lengths != nullptr) return grade_of_cost(loss + 2 * (terms.y + cosine_rounding()));
    if (metric == Metric::kIp)
      return grade_of_cost(fmaf(loss, terms.z, terms.y + 2 * rounding.sum * fabsf(terms.x)));
    const float distance =
        rounding.largest_distance(terms.y, 2 * loss) * terms.w + kUnderflowingDistance;
    return grade_of_cost(distance * distance);
  }

 private:
  // Of t * length, as two bfloat16 each and within the sum, and of the float32 cosine.
  __device__ float cosine_rounding() const { return 0x1p-15f + 4 * rounding.sum; }

  // A row is (l0, l0, error, l1, 1, 1, 1, l1) for length / z = l0 + l1, and a query
  // (c0, c1, 1, c0, s0, s1, s2, c1) for -t = c0 + c1. A row whose square may underflow gets NaN.
  __device__ uint4 cosine_row_term(float error, float length) const {
    const float scaled = length > 1e-15f ? length * kQueryLength * *scale : NAN;
    const uint32_t parts = in_two(scaled), rest = parts & 0xffff0000;
    const float slack = 1.01f * fmaf(scaled, cosine_rounding(), error);
    return {__byte_perm(parts, 0, 0x1010), (in_two(sample ? -slack : slack) & 0xffff) | rest,
            kThreeOnes.x, kThreeOnes.y | rest};
  }

  // The nearest bfloat16 in the low half, and the nearest to what that leaves in the high half.
  __device__ static uint32_t in_two(float value) {
    const float head = __bfloat162float(__float2bfloat16_rn(value));
    const __nv_bfloat162 parts = __floats2bfloat162_rn(head, value - head);
    return reinterpret_cast<const uint32_t&>(parts);
  }

  __device__ static uint32_t clamped(float start) {
    return __float_as_uint(fmaxf(fminf(start, kLargestStart), -kLargestStart));
  }
};

// The Operand of driver.cuh: queries, less their centroids, as float16 in the rows' frame.
struct NarrowedQueries {
  FloatQueries queries;
  Zones zones;
  Frame frame;
  const float* lengths = nullptr;  // of the rows, for the cosine

  // Measures the frame. `table_bytes` are those that each of its centres would need.
  NarrowedQueries(const Job& job, const BoundedPlan& plan, const FloatQueries& queries,
                  const Sample& sample, const Padding& padding, int64_t table_bytes = 0);

  Problem in_zones(Problem problem) const {
    if (zones.leaders != nullptr)
      problem.lists.zones = zones.of_vector, problem.lists.count = Zones::kMost;
    return problem;
  }

  FloatBound bound() const {
    return {queries.metric, Rounding(frame.positions), lengths, frame.scale};
  }

  // A query that float16 or the bound cannot hold is marked as overflowed.
  void prepare(CudaContext& context, const Problem& batch, int64_t first_query,
               const Workspace& workspace) const;
};

}  // namespace torchpq::cuda
