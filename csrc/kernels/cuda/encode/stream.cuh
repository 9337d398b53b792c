// With u the row and r the codeword in the frame, the nearest has the highest merit u.r - |r|^2
// / 2. The tensor cores give each merit plus its rounding error; docs/cuda-kernels.md derives that.
//
// A lane's merits of a row form a grid: 16 columns for each product of 64 codewords. It keeps the
// best of each column, and the best three products. Whatever may rival the best merit lies where a
// good column meets a good product, and that is mostly one place. Differences settle the others.
#pragma once

#include "kernels/cuda/encode/streamed_codewords.cuh"
#include "kernels/cuda/scoring.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {

constexpr int kCodewordsAtOnce = 64;  // in a product
constexpr int kColumns = kCodewordsAtOnce / 4;
constexpr int kMostSteps = 8, kStepDims = kStepBytes / sizeof(__half);
constexpr int64_t kMostCodewords = kCodewordsAtOnce << 16;
constexpr float kLongest = 1e14f, kNoMerit = -1e30f;

constexpr int steps_for(int64_t dim) {
  const int steps = static_cast<int>(ceil_div<int64_t>(dim, kStepDims));
  return steps <= 4 ? steps : round_up(steps, 2);
}

constexpr int most_warpgroups(int steps) { return steps <= 4 ? 4 : 3; }  // for their registers
constexpr int chunks_in_product(int steps) { return (1 + 4 * steps) * kCodewordsAtOnce; }

// Where a lane's rivals for a row lie.
struct alignas(8) Rivals {
  static constexpr int kNone = -1, kAll = -2;

  uint16_t columns;  // a bit each
  uint16_t product;
  int others;  // a second product, kNone or kAll
};

struct Stream {
  Assignment job;
  Frame frame;
  Rounding rounding;
  bool fours;
  int products;
  int stage_products;  // in each half of shared memory
  uint4* narrowed;     // (products, 1 + 4 * steps, kCodewordsAtOnce): tiles of tile_product.cuh
  Rivals* rivals;      // (rows, 4)

  __device__ int steps() const { return frame.positions / kStepDims; }

  __device__ uint4* term_of(int codeword) const {
    return narrowed + int64_t{codeword / kCodewordsAtOnce} * chunks_in_product(steps()) +
           codeword % kCodewordsAtOnce;
  }
};

// Rounds a vector to float16, and measures it and what that loses.
struct Narrower {
  float squares = 0, errors = 0;

  __device__ uint32_t pair(float low, float high) {
    const auto held = [](float value) { return fminf(fmaxf(value, -65504.f), 65504.f); };
    const uint32_t halves = pack_halves(held(low), held(high));
    const float2 kept = __half22float2(reinterpret_cast<const __half2&>(halves));
    squares = fmaf(low, low, fmaf(high, high, squares));
    errors = add_term(add_term(errors, Metric::kL2, low, kept.x), Metric::kL2, high, kept.y);
    return halves;
  }

  // By the `lanes` that share the vector: its length and its loss, rounded up to two bfloat16.
  __device__ uint32_t finish(int lanes) {
    squares = sum_over_lanes(squares, lanes);
    const float length = fmaf(sqrtf(squares), 1.001f, 0x1p-20f);
    const float loss = fmaf(sqrtf(sum_over_lanes(errors, lanes)), 1.001f, 0x1p-22f * length);
    const __nv_bfloat162 both{__float2bfloat16_ru(length), __float2bfloat16_ru(loss)};
    return reinterpret_cast<const uint32_t&>(both);
  }
};

__device__ inline float length_in(uint32_t sizes) { return __uint_as_float(sizes << 16); }
__device__ inline float loss_in(uint32_t sizes) { return __uint_as_float(sizes & 0xffff0000); }

// The steps before and after the pass, in a file each.
void narrow_codewords(CudaContext& context, const Stream& stream);
void settle_rivals(CudaContext& context, const Stream& stream);

}  // namespace torchpq::cuda
