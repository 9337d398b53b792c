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
};

struct Span {
  int64_t first;  // among the tokens of all sequences and heads
  int64_t count;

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

  __device__ Span span(const PqAttention& args, int64_t sequence, int64_t head, int split,
                       int64_t step) const {
    const int64_t start = min(max(args.starts[sequence], int64_t{0}), args.tokens);
    const int64_t end = min(max(args.ends[sequence], start), args.tokens);
    const Span whole{(sequence * args.heads + head) * args.tokens + start, end - start};
    return whole.part(split, count_, step);
  }

  // `sum` is that of the values' channel, each weighted by 2**(logit - mass.top).
  __device__ void hand_in(int64_t row, int split, int channel, Mass mass, float sum) const {
    if (count_ == 1) return finish(row, channel, mass, sum);
    sums_[(row * count_ + split) * dim_ + channel] = sum;
    if (channel == 0) masses_[row * count_ + split] = mass;
  }

  // By a whole block, for kWarp channels from `first` on.
  __device__ void merge_row(int64_t row, int first) const;

 private:
  __device__ void finish(int64_t row, int channel, Mass mass, float sum) const {
    with_elements(output_, [&]<class T>(const T* output) {
      const_cast<T*>(output)[row * dim_ + channel] = T(mass.total == 0 ? 0.f : sum / mass.total);
    });
    if (channel == 0) lse_[row] = (mass.top + log2f(mass.total)) * kLn2;
  }

  int count_;
  int dim_;
  int64_t rows_;
  Floats output_;
  float* lse_;
  float* sums_ = nullptr;   // (rows, count, dim)
  Mass* masses_ = nullptr;  // (rows, count)
};

// Half-precision queries and 8-bit codes of the common shapes, on the tensor cores.
bool fits_fragments(const PqAttention& args);
void attend_in_fragments(CudaContext& context, const PqAttention& args);

// Half-precision queries, with keys that fit in shared memory, on the tensor cores.
bool fits_tiles(const PqAttention& args);
void attend_in_tiles(CudaContext& context, const PqAttention& args);

// Any shape and dtype.
void attend_in_float32(CudaContext& context, const PqAttention& args);

}  // namespace torchpq::cuda
