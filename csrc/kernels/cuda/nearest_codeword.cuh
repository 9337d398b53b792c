// The nearest codeword of short sub-vectors. A block narrows one sub-codebook into shared memory;
// each warp takes 32 rows at a time, one a lane. Tensor cores estimate all distances twice: first
// for the smallest, then to mark those that the rounding bound cannot tell from it. A row with one
// mark is done, and differences settle the others.
#pragma once

#include "kernels/cuda/keys.cuh"
#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/scoring.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {

// Indices as they are written: bytes for 8-bit codes, else int32.
struct Labels {
  void* data;  // (rows, m)
  bool bytes;

  __device__ void set(int64_t place, uint32_t label) const {
    if (bytes)
      static_cast<uint8_t*>(data)[place] = static_cast<uint8_t>(label);
    else
      static_cast<uint32_t*>(data)[place] = label;
  }
};

struct Encoding {
  static constexpr int kThreads = 256, kWarps = kThreads / kWarp;
  static constexpr int kRun = 32;  // codewords multiplied in one unrolled run

  Floats x;
  int64_t rows;
  Codebook codebook;
  Labels labels;
  int64_t block_rows;
  bool fours;
  Rounding rounding;
};

// A narrowed vector has kChunks chunks of 8 halves. A codeword c is (-2c, |c|^2 in two halves) and
// a row x is (x, 1, 1), so their product is |x - c|^2 - |x|^2.
template <int kChunks>
class NearestCodeword {
  static constexpr int kDims = 8 * kChunks - 2, kRun = Encoding::kRun;
  static constexpr float kLengthError = 0x1p-23f;  // twice the underflow of a length in two halves

 public:
  static constexpr int kMostDims = kDims;

  static int64_t shared_bytes(int64_t ksub) {
    return (round_up<int64_t>(ksub, kRun) + Encoding::kThreads) * kChunks * sizeof(uint4);
  }

  __device__ NearestCodeword(const Encoding& job, int64_t sub, float* centre)
      : job_(job),
        sub_(sub),
        ksub_(static_cast<int>(job.codebook.ksub)),
        dsub_(static_cast<int>(job.codebook.dsub)),
        runs_(ceil_div(ksub_, kRun)),
        codewords_(job.codebook.data + sub * ksub_ * dsub_),
        centre_(centre),
        own_(dynamic_shared<uint4>() + warp_id() * kChunks * kWarp),
        table_(dynamic_shared<uint4>() + Encoding::kThreads * kChunks) {
    measure();
    narrow_codewords();
  }

  // By a whole warp.
  __device__ uint32_t nearest(int64_t row) const {
    const int64_t first = (row * job_.codebook.m + sub_) * dsub_;
    uint4 rows[kChunks];
    const float squared = narrow_row(first, rows), length = quick_sqrt(squared);

    // Estimates are not negative but for rounding, so they order as integers, three at a time.
    int least[4] = {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX};
    float starts[4];
    share(squared, starts);
    for (int run = 0; run < runs_; ++run) {
      estimate(rows, run, starts, [&](int group, float front, float back) {
        least[group] = __vimin3_s32(least[group], __float_as_int(front), __float_as_int(back));
      });
    }
    const auto own = collect<int4>(least);
    const float best = job_.rounding.largest_distance(
                           length, __int_as_float(min(min(own.x, own.y), min(own.z, own.w)))) +
                       kUnderflowingDistance * scale_;
    const float limit = job_.rounding.largest_estimate(length, best) + kLengthError;
    const bool bounded = finite_ && isfinite(limit) && best < 1e18f * scale_;

    share(squared - limit, starts);
    Choice choice;
    for (int first_run = 0; first_run < runs_; first_run += 4) {
      uint32_t marks[4] = {};
      const int runs = min(4, runs_ - first_run);
      for (int run = first_run + runs - 1; run >= first_run; --run) {
        estimate(rows, run, starts, [&](int group, float front, float back) {
          marks[group] = push_sign(push_sign(marks[group], back), front);
        });
      }
      // Bit 8r + 2i + e of word t is codeword 32r + 8i + 2t + e of these runs.
      const uint4 words = collect<uint4>(marks);
      if (!bounded) continue;
      uint64_t front = words.x | uint64_t{words.y} << 32, back = words.z | uint64_t{words.w} << 32;
      while (front | back) {
        const bool in_front = front != 0;
        const uint64_t marked = in_front ? front : back;
        const int bit = __ffsll(marked) - 1;
        (in_front ? front : back) = marked & (marked - 1);
        consider(
            choice, first,
            first_run * kRun + (bit & 30) * 4 + (bit & 1) + (bit >> 5) * 2 + (in_front ? 0 : 4));
      }
    }
    if (!bounded) {
#pragma unroll 1
      for (int index = 0; index < ksub_; ++index) consider(choice, first, index);
    }
    return choice.best == kNoKey ? max(choice.only, 0) : row_of(choice.best);
  }

 private:
  // The first candidate is not scored until there is a second.
  struct Choice {
    int only = -1;
    Key best = kNoKey;
  };

  __device__ void consider(Choice& choice, int64_t first, int index) const {
    if (index >= ksub_) return;
    if (choice.only < 0) {
      choice.only = index;
      return;
    }
    if (choice.best == kNoKey) choice.best = exact_key(job_, first, codewords_, choice.only);
    choice.best = min(choice.best, exact_key(job_, first, codewords_, index));
  }

  __device__ __noinline__ static Key exact_key(const Encoding& job, int64_t first,
                                               const float* codewords, int index) {
    const int dsub = static_cast<int>(job.codebook.dsub);
    float sum = 0;
    with_elements(job.x, [&](const auto* x) {
      with_width(job.fours, [&](auto width) {
#pragma unroll 2
        for (int i = 0; i < dsub; i += width) {
          const auto own = load_piece<width>(x + first + i);
          const auto codeword = load_piece<width>(codewords + index * dsub + i);
          for (int j = 0; j < width; ++j) sum = add_term(sum, Metric::kL2, own[j], codeword[j]);
        }
      });
    });
    return make_key(grade_of_cost(sum), index);
  }

  // The centre is the mean codeword. The scale keeps each squared length below 2^14.
  __device__ void measure() {
    __shared__ float largest[Encoding::kWarps];
    for (int dim = warp_id(); dim < 8 * kChunks; dim += Encoding::kWarps) {
      float sum = 0;
      for (int i = lane_id(); i < ksub_ && dim < dsub_; i += kWarp)
        sum += codewords_[i * dsub_ + dim] / ksub_;
      sum = sum_over_lanes(sum, kWarp);
      if (lane_id() == 0) centre_[dim] = sum;
    }
    __syncthreads();
    float spread = 0;
    for (int i = threadIdx.x; i < ksub_ * dsub_; i += Encoding::kThreads) {
      const float distance = fabsf(codewords_[i] - centre_[i % dsub_]);
      spread = isnan(distance) ? INFINITY : fmaxf(spread, distance);
    }
    spread = max_over_warp(spread);
    if (lane_id() == 0) largest[warp_id()] = spread;
    __syncthreads();
    spread = max_over_warp(largest[lane_id() % Encoding::kWarps]) * sqrtf(dsub_);
    scale_ = scale_to(spread, 7);
    finite_ = spread * scale_ <= 128;
  }

  // The table is (runs, kChunks, lane, 4): lane 4g + t's word of codewords g, g + 8, g + 16, g
  // + 24.
  __device__ void narrow_codewords() const {
    for (int index = threadIdx.x; index < runs_ * kRun; index += Encoding::kThreads) {
      auto* words =
          reinterpret_cast<uint32_t*>(table_ + index / kRun * kChunks * kWarp + index % 8 * 4) +
          index % kRun / 8;
      const auto store = [&](int word, uint32_t value) {
        words[4 * (word / 4 * kWarp + word % 4)] = value;
      };
      const auto doubled = [&](int dim) {
        return index < ksub_ && dim < dsub_
                   ? (codewords_[index * dsub_ + dim] - centre_[dim]) * scale_ * -2
                   : 0;
      };
      float squared = 0;
      for (int word = 0; word < kDims / 2; ++word) {
        const uint32_t halves = pack_halves(doubled(2 * word), doubled(2 * word + 1));
        squared = add_squares(squared, halves);
        store(word, halves);
      }
      squared /= 4;
      const float high = __half2float(__float2half_rn(squared));
      store(kDims / 2,
            index < ksub_ ? pack_halves(high, squared - high) : pack_halves(INFINITY, 0));
    }
    __syncthreads();
  }

  // Makes matrix operands of the warp's rows. Returns this lane's row's squared length.
  __device__ float narrow_row(int64_t first, uint4 (&rows)[kChunks]) const {
    float values[8 * kChunks];
    const auto load = [&](const auto* x) {
#pragma unroll
      for (int i = 0; i < 8 * kChunks; i += 4) {
        const auto four = load_four(x + first, i, dsub_, job_.fours);
        for (int j = 0; j < 4; ++j) values[i + j] = four[j];
      }
    };
    with_elements(job_.x, load);

    float squared = 0;
    uint32_t words[4 * kChunks];
#pragma unroll
    for (int i = 0; i < kDims; i += 2) {
      words[i / 2] =
          pack_halves((values[i] - centre_[i]) * scale_, (values[i + 1] - centre_[i + 1]) * scale_);
      squared = add_squares(squared, words[i / 2]);
    }
    words[kDims / 2] = pack_halves(1, 1);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      own_[i * kWarp + lane_id()] = {words[4 * i], words[4 * i + 1], words[4 * i + 2],
                                     words[4 * i + 3]};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      rows[i] = load_matrices(shared_address(own_ + i * kWarp + lane_id()));
    return squared;
  }

  // Calls use(group, front, back) with the estimates of row 8 * group + g against codewords
  // 8i + 2t and 8i + 2t + 1 of a run, for i from 3 down to 0.
  template <class Use>
  __device__ void estimate(const uint4 (&rows)[kChunks], int run, const float (&starts)[4],
                           const Use& use) const {
    uint32_t words[kChunks][4];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      reinterpret_cast<uint4&>(words[c]) = table_[(run * kChunks + c) * kWarp + lane_id()];
    }
#pragma unroll
    for (int i = 3; i >= 0; --i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto operand = [&](int c) {
          return half == 0 ? uint2{rows[c].x, rows[c].y} : uint2{rows[c].z, rows[c].w};
        };
        float sums[4] = {starts[2 * half], starts[2 * half], starts[2 * half + 1],
                         starts[2 * half + 1]};
#pragma unroll
        for (int c = 0; c + 1 < kChunks; c += 2) {
          mma<Operands::kFloat16>(
              sums, uint4{operand(c).x, operand(c).y, operand(c + 1).x, operand(c + 1).y},
              words[c][i], words[c + 1][i]);
        }
        if constexpr (kChunks % 2 == 1) half_mma(sums, operand(kChunks - 1), words[kChunks - 1][i]);
        use(2 * half, sums[0], sums[1]);
        use(2 * half + 1, sums[2], sums[3]);
      }
    }
  }

  // From each row's own lane to the four lanes that hold its estimates, and back.
  __device__ static void share(float value, float (&of_group)[4]) {
    for (int group = 0; group < 4; ++group)
      of_group[group] = __shfl_sync(kAllLanes, value, 8 * group + lane_id() / 4);
  }

  template <class Vector, class Word>
  __device__ Vector collect(const Word (&of_group)[4]) const {
    __syncwarp();
    for (int group = 0; group < 4; ++group)
      reinterpret_cast<Word*>(own_)[group * kWarp + lane_id()] = of_group[group];
    __syncwarp();
    return reinterpret_cast<const Vector*>(own_)[lane_id()];
  }

  const Encoding& job_;
  int64_t sub_;
  int ksub_;
  int dsub_;
  int runs_;
  const float* codewords_;
  float* centre_;
  uint4* own_;  // this warp's (kChunks, kWarp)
  uint4* table_;
  float scale_;
  bool finite_;
};

// Neighbouring blocks take neighbouring sub-vectors of the same rows, which share cache lines.
template <int kChunks>
__global__ void __launch_bounds__(Encoding::kThreads, kChunks <= 2 ? 4 : 2)
    nearest_codeword_kernel(const __grid_constant__ Encoding job) {
  __shared__ __align__(16) float centre[8 * kChunks];
  const int64_t sub = blockIdx.x % job.codebook.m,
                begin = blockIdx.x / job.codebook.m * job.block_rows;
  const int64_t end = min(begin + job.block_rows, job.rows);
  const NearestCodeword<kChunks> codewords(job, sub, centre);
  for (int64_t row = begin + threadIdx.x; row - lane_id() < end; row += Encoding::kThreads) {
    const uint32_t label = codewords.nearest(min(row, end - 1));
    if (row < end) job.labels.set(row * job.codebook.m + sub, label);
  }
}

}  // namespace torchpq::cuda
