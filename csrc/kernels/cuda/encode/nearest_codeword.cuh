// The nearest codeword of short sub-vectors. A block narrows one sub-codebook into shared memory;
// each warp takes 32 rows at a time, one a lane. Tensor cores estimate all distances, and keep the
// least of each group of codewords. Differences then settle the groups that the rounding bound
// cannot tell from the best, which is mostly one.
#pragma once

#include "kernels/cuda/encode/labels.cuh"
#include "kernels/cuda/keys.cuh"
#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/scoring.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {

struct Encoding {
  static constexpr int kThreads = 256, kWarps = kThreads / kWarp;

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
  static constexpr int kDims = 8 * kChunks - 2;
  static constexpr int kGroup = 8, kRun = 4 * kGroup;  // codewords of one lane, and of a product
  static constexpr int kRoundRuns = 8;                 // so that a word has a bit for each group
  static constexpr float kLengthError = 0x1p-23f;  // twice the underflow of a length in two halves

  // A warp's exchange holds its narrowed rows, or a round's least estimates. Padding spreads the
  // latter over the banks.
  static constexpr int kPaddedRows = kWarp + 2;
  static constexpr int kExchange = std::max(kChunks * kWarp, (kRoundRuns * kPaddedRows));

 public:
  static constexpr int kMostDims = kDims;

  static int64_t shared_bytes(const Codebook& book) {
    const int64_t codeword = kChunks + ceil_div<int64_t>(book.dsub, 4);
    return (Encoding::kWarps * kExchange + round_up<int64_t>(book.ksub, kRun) * codeword) *
           sizeof(uint4);
  }

  __device__ NearestCodeword(const Encoding& job, int64_t sub, float* centre)
      : job_(job),
        ksub_(static_cast<int>(job.codebook.ksub)),
        dsub_(static_cast<int>(job.codebook.dsub)),
        runs_(ceil_div(ksub_, kRun)),
        codewords_(job.codebook.data + sub * ksub_ * dsub_),
        centre_(centre),
        exchange_(dynamic_shared<uint4>() + warp_id() * kExchange),
        table_(dynamic_shared<uint4>() + Encoding::kWarps * kExchange),
        exact_(reinterpret_cast<Four<float>*>(table_ + runs_ * kRun * kChunks)) {
    measure();
    store_codewords();
  }

  // For the sub-vector at `place` among all (rows, m). By a whole warp.
  __device__ uint32_t nearest(int64_t place) const {
    Row own;
    with_elements(job_.x, [&](const auto* x) { own.load(x + place * dsub_, dsub_, job_.fours); });
    uint4 operands[kChunks];
    const float squared = narrow(own, operands), length = quick_sqrt(squared);
    float starts[4];
    for (int i = 0; i < 4; ++i) starts[i] = __shfl_sync(kAllLanes, squared, 8 * i + lane_id() / 4);

    int least = INT32_MAX;
    Key best = kNoKey;
#pragma unroll 1
    for (int first_run = 0; first_run < runs_; first_run += kRoundRuns) {
      int of_group[kWarp];
      // Short runs cost less than a branch between them.
      if (kChunks <= 2 && first_run + kRoundRuns <= runs_)
        estimate_round<true>(operands, starts, first_run);
      else
        estimate_round<false>(operands, starts, first_run);
      collect(of_group);
      for (int i = 0; i < kWarp; i += 2) least = __vimin3_s32(least, of_group[i], of_group[i + 1]);
      const float distance = job_.rounding.largest_distance(length, __int_as_float(least)) +
                             kUnderflowingDistance * scale_;
      const float limit = job_.rounding.largest_estimate(length, distance) + kLengthError;
      uint32_t marks = 0;
      for (int i = kWarp - 1; i >= 0; --i)
        marks = push_sign(marks, __int_as_float(of_group[i]) - limit);
      const bool bounded = finite_ && isfinite(limit) && distance < 1e18f * scale_;
      if (!bounded) marks = ~0u >> 4 * max(0, first_run + kRoundRuns - runs_);
      for (; marks != 0; marks &= marks - 1)
        best = min(best, best_of_group(own, first_run * kRun + (__ffs(marks) - 1) * kGroup));
    }
    return row_of(best);
  }

 private:
  // A sub-vector in float32, with zeros past its end.
  struct Row {
    static constexpr int kFours = 2 * kChunks;
    float values[4 * kFours];

    template <class T>
    __device__ void load(const T* x, int dsub, bool fours) {
#pragma unroll
      for (int i = 0; i < 4 * kFours; i += 4) {
        const auto four = load_four(x, i, dsub, fours);
        for (int j = 0; j < 4; ++j) values[i + j] = four[j];
      }
    }
  };

  // Neighbouring lanes take a group's codewords in different orders, and so different banks. A sum
  // of squares orders as its bits do, with NaN last.
  __device__ Key best_of_group(const Row& row, int first) const {
    const int start = first + lane_id() % kGroup;
    float sums[kGroup] = {};
#pragma unroll
    for (int four = 0; four < Row::kFours; ++four) {
      if (four > 0 && 4 * four >= dsub_) break;
      for (int i = 0; i < kGroup; ++i) {
        const Four<float> codeword = exact_[four * runs_ * kRun + (start ^ i)];
        for (int j = 0; j < 4; ++j)
          sums[i] = add_term(sums[i], Metric::kL2, row.values[4 * four + j], codeword[j]);
      }
    }
    Key best = kNoKey;
    for (int i = 0; i < kGroup; ++i)
      best = min(best, make_key(__float_as_uint(sums[i]), start ^ i));
    return best;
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

  // The table is (runs, kChunks, lane, 4): lane 4g + t has word t of column g of four products.
  // Codeword 8t + 2i + e of a run is column 2t + e of product i, so a lane's sums are of one
  // group. The float32 copy is (fours, codewords), padded with codewords of NaN.
  __device__ void store_codewords() const {
    for (int index = threadIdx.x; index < runs_ * kRun; index += Encoding::kThreads) {
      for (int dim = 0; dim < round_up(dsub_, 4); ++dim) {
        exact_[dim / 4 * runs_ * kRun + index].values[dim % 4] =
            index >= ksub_ ? NAN
            : dim < dsub_  ? codewords_[index * dsub_ + dim]
                           : 0;
      }
      const int column = index % kRun / kGroup * 2 + index % 2;
      auto* words =
          reinterpret_cast<uint32_t*>(table_ + index / kRun * kChunks * kWarp + column * 4) +
          index % kGroup / 2;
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
  __device__ float narrow(const Row& row, uint4 (&operands)[kChunks]) const {
    float squared = 0;
    uint32_t words[4 * kChunks];
#pragma unroll
    for (int i = 0; i < kDims; i += 2) {
      words[i / 2] = pack_halves((row.values[i] - centre_[i]) * scale_,
                                 (row.values[i + 1] - centre_[i + 1]) * scale_);
      squared = add_squares(squared, words[i / 2]);
    }
    words[kDims / 2] = pack_halves(1, 1);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      exchange_[i * kWarp + lane_id()] = {words[4 * i], words[4 * i + 1], words[4 * i + 2],
                                          words[4 * i + 3]};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      operands[i] = load_matrices(shared_address(exchange_ + i * kWarp + lane_id()));
    return squared;
  }

  // Puts each row's least estimate in each group of a round in the exchange; infinity past the last
  // run. Estimates are not negative but for rounding, so they order as integers, three at a time.
  template <bool kWhole>
  __device__ void estimate_round(const uint4 (&operands)[kChunks], const float (&starts)[4],
                                 int first_run) const {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int least[4][4];  // (run, eight rows)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int run = first_run + 4 * half + i;
        for (int& value : least[i]) value = __float_as_int(INFINITY);
        if (kWhole || run < runs_) estimate_run(operands, starts, run, least[i]);
      }
      for (int i = 0; i < 4; ++i) {
        reinterpret_cast<int4*>(
            exchange_)[(4 * half + lane_id() % 4) * kPaddedRows + 8 * i + lane_id() / 4] = {
            least[0][i], least[1][i], least[2][i], least[3][i]};
      }
    }
    __syncwarp();
  }

  // Those of the lane's own row.
  __device__ void collect(int (&of_group)[kWarp]) const {
#pragma unroll
    for (int i = 0; i < kRoundRuns; ++i) {
      const int4 of_run = reinterpret_cast<const int4*>(exchange_)[i * kPaddedRows + lane_id()];
      int* first = of_group + i / 4 * 16 + i % 4;
      first[0] = of_run.x, first[4] = of_run.y, first[8] = of_run.z, first[12] = of_run.w;
    }
  }

  // Lowers least[i] to the estimates of row 8i + g against group t of a run.
  __device__ void estimate_run(const uint4 (&rows)[kChunks], const float (&starts)[4], int run,
                               int (&least)[4]) const {
    uint32_t words[kChunks][4];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      reinterpret_cast<uint4&>(words[c]) = table_[(run * kChunks + c) * kWarp + lane_id()];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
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
        for (int h = 0; h < 2; ++h) {
          least[2 * half + h] = __vimin3_s32(least[2 * half + h], __float_as_int(sums[2 * h]),
                                             __float_as_int(sums[2 * h + 1]));
        }
      }
    }
  }

  const Encoding& job_;
  int ksub_;
  int dsub_;
  int runs_;
  const float* codewords_;
  float* centre_;
  uint4* exchange_;
  uint4* table_;
  Four<float>* exact_;
  float scale_;
  bool finite_;
};

// Neighbouring blocks take neighbouring sub-vectors of the same rows, which share cache lines.
template <int kChunks>
__global__ void __launch_bounds__(Encoding::kThreads, kChunks <= 2   ? 3
                                                      : kChunks <= 5 ? 2
                                                                     : 1)
    nearest_codeword_kernel(const __grid_constant__ Encoding job) {
  __shared__ __align__(16) float centre[8 * kChunks];
  const int64_t sub = blockIdx.x % job.codebook.m,
                begin = blockIdx.x / job.codebook.m * job.block_rows;
  const int rows = static_cast<int>(min(job.block_rows, job.rows - begin));
  const NearestCodeword<kChunks> codewords(job, sub, centre);
  for (int first = uniform(warp_id() * kWarp); first < rows; first += Encoding::kThreads) {
    const int64_t place =
        begin * job.codebook.m + sub +
        uint64_t{min(first + lane_id(), rows - 1u)} * static_cast<uint32_t>(job.codebook.m);
    const uint32_t label = codewords.nearest(place);
    if (first + lane_id() < rows) job.labels.set(place, label);
  }
}

}  // namespace torchpq::cuda
