// How far a float16 tensor-core estimate can lie from the float32 score. Both vectors are centred,
// multiplied by a power of two and rounded to float16 first; lengths here are in those units.
// docs/cuda-kernels.md derives the formulas.
#pragma once

#include <cmath>

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// Within 2^-22 of the square root, which the margins below absorb.
__device__ inline float quick_sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// The power of two that brings `largest` to just under 2^exponent.
__device__ inline float scale_to(float largest, int exponent) {
  if (!(largest > 0 && largest <= FLT_MAX)) return 1;
  return ldexpf(1, max(-100, min(100, exponent - 1 - ilogbf(largest))));
}

struct Rounding {
  // Relative error of one element, with 1% to spare for the float32 steps around it.
  static constexpr float kElement = 1.01f * 0x1p-11f;

  float underflow;  // the length of the absolute errors of a whole vector
  float sum;        // relative error of a sum of products; tensor cores truncate

  explicit Rounding(int64_t dim)
      : underflow(0x1p-24f * std::sqrt(static_cast<float>(dim))),
        sum(0x1p-23f * static_cast<float>(dim + 32)) {}

  // The largest estimate of the squared distance from a query of this length to any row whose
  // float32 distance is at most `distance`.
  __device__ float largest_estimate(float length, float distance) const {
    const float reach = moved(length, distance);
    return reach * reach + summing_error(length + reach);
  }

  // The largest float32 distance of a row with this estimate.
  __device__ float largest_distance(float length, float estimate) const {
    estimate = fmaxf(estimate, 0);
    return moved(length, quick_sqrt(estimate + 2 * summing_error(length + quick_sqrt(estimate))));
  }

 private:
  // Rounding moves each end by kElement of its length, and a row is at most length + distance long.
  __device__ float moved(float length, float distance) const {
    return distance * (1 + kElement + sum) + 2 * (kElement * length + underflow);
  }

  __device__ float summing_error(float length) const { return 5 * sum * length * length; }
};

// Squared distances below the smallest normal float32 lose bits, and may all tie.
constexpr float kUnderflowingDistance = 0x1p-62f;

}  // namespace torchpq::cuda
