// A warp, or a team of them, attends to one split of a sequence's range, for a few rows, and hands
// in a partial softmax. Logits are in units of ln(2).
#pragma once

#include "kernels/attention.h"
#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

constexpr float kLn2 = 0.693147180559945309f;
constexpr float kLog2E = 1.44269504088896341f;

// A reference logit, at or a little below the largest, and the sum of 2**(logit - top).
struct alignas(8) Mass {
  float top;
  float total;

  // Finite, so that a masked logit of -inf weighs 0 and not NaN.
  __device__ static Mass none() { return {-FLT_MAX, 0}; }
  __device__ float natural_log() const { return (top + log2f(total)) * kLn2; }
};

struct Span {
  int64_t first;  // among the tokens of all sequences and heads
  int64_t count;

  __device__ static Span of(const PqAttention& args, int64_t sequence, int64_t head) {
    const int64_t start = min(max(args.starts[sequence], int64_t{0}), args.tokens);
    const int64_t end = min(max(args.ends[sequence], start), args.tokens);
    return {(sequence * args.heads + head) * args.tokens + start, end - start};
  }

  // All parts but the last are whole multiples of `step` tokens.
  __device__ Span part(int index, int parts, int64_t step) const {
    const int64_t each = round_up(ceil_div<int64_t>(count, parts), step);
    const int64_t before = min(index * each, count);
    return {first + before, min(each, count - before)};
  }
};

class Splits {
 public:
  // Takes scratch for the partial results, if there are several.
  Splits(CudaContext& context, const PqAttention& args, int64_t count);

  // To follow the kernel that hands in.
  void merge(CudaContext& context) const;

  __host__ __device__ int count() const { return count_; }

  // `sum` is that of the values' channel, each weighted by 2**(logit - mass.top).
  __device__ void hand_in(int64_t row, int split, int channel, Mass mass, float sum) const {
    if (count_ == 1) return finish(row, channel, mass, sum);
    sums_[(row * count_ + split) * dim_ + channel] = sum;
    if (channel == 0) masses_[row * count_ + split] = mass;
  }

  // The same by a row's four lanes, for an output of T. They hold its `h`-th sums of a product, as
  // in tile_product.cuh, from channel `first` on.
  template <class T, int kSums>
  __device__ void hand_in(int64_t row, int split, int first, Mass mass, const float (&sums)[kSums],
                          int h) const {
    const auto store = [&]<class To>(To* to, float factor) {
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const int channel = first + 2 * (i + lane_id() % 4);
        const Piece<To, 2> pair{To(sums[i + 2 * h] * factor), To(sums[i + 2 * h + 1] * factor)};
        if (dim_ % 2 == 0) {
          if (channel < dim_) *reinterpret_cast<Piece<To, 2>*>(to + channel) = pair;
        } else {
          for (int e = 0; e < 2 && channel + e < dim_; ++e) to[channel + e] = pair.values[e];
        }
      }
    };
    if (count_ > 1) {
      store(sums_ + (row * count_ + split) * dim_, 1);
      if (first + lane_id() % 4 == 0) masses_[row * count_ + split] = mass;
    } else {
      store(static_cast<T*>(const_cast<void*>(output_.data)) + row * dim_,
            mass.total == 0 ? 0 : 1 / mass.total);
      if (first + lane_id() % 4 == 0) lse_[row] = mass.natural_log();
    }
  }

  // By a whole block, for kWarp channels from `first` on.
  __device__ void merge_row(int64_t row, int first) const;

 private:
  __device__ void finish(int64_t row, int channel, Mass mass, float sum) const {
    with_elements(output_, [&]<class T>(const T* output) {
      const_cast<T*>(output)[row * dim_ + channel] = T(mass.total == 0 ? 0.f : sum / mass.total);
    });
    if (channel == 0) lse_[row] = mass.natural_log();
  }

  int count_;
  int dim_;
  int64_t rows_;
  Floats output_;
  float* lse_;
  float* sums_ = nullptr;   // (rows, count, dim)
  Mass* masses_ = nullptr;  // (rows, count)
};

// Many rows of any dtype, on Hopper's tensor cores.
bool fits_panels(const PqAttention& args);
void attend_in_panels(CudaContext& context, const PqAttention& args);

// Half-precision queries and 8-bit codes of the common shapes, on the tensor cores.
bool fits_fragments(const PqAttention& args);
void attend_in_fragments(CudaContext& context, const PqAttention& args);

// Half-precision queries, with keys that fit in shared memory, on the tensor cores.
bool fits_tiles(const PqAttention& args);
void attend_in_tiles(CudaContext& context, const PqAttention& args);

// Any shape and dtype.
void attend_in_float32(CudaContext& context, const PqAttention& args);

}  // namespace torchpq::cuda
