// The float32 scores that decide every result: sums of squared differences, or of products.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// One dimension's term, for a row that stands for centroid + x.
__device__ inline float add_term(float sum, Metric metric, float query, float centroid, float x) {
  if (metric == Metric::kIp) return fmaf(query, centroid + x, sum);
  const float difference = (query - centroid) - x;
  return fmaf(difference, difference, sum);
}

// `centroid` may be null, for zeros.
struct Query {
  const float* values;
  const float* centroid;
  Metric metric;

  __device__ float add_one(float sum, int dim, float x) const {
    return add_term(sum, metric, values[dim], centroid ? centroid[dim] : 0.f, x);
  }

  template <class T>
  __device__ float add_four(float sum, int dim, Four<T> x) const {
    const Four<float> own = load_four(values + dim);
    const Four<float> offset = centroid ? load_four(centroid + dim) : Four<float>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = add_term(sum, metric, own[i], offset[i], x[i]);
    return sum;
  }

  // The score of x against dimensions [first, first + width), shared by a group of `lanes` lanes.
  template <class T>
  __device__ float score(const T* x, int first, int width, int lanes, bool fours) const {
    const int lane = threadIdx.x & (lanes - 1);
    float sum = 0;
    if (fours) {
#pragma unroll 4
      for (int i = 4 * lane; i < width; i += 4 * lanes) {
        sum = add_four(sum, first + i, load_four(x + i));
      }
    } else {
#pragma unroll 4
      for (int i = lane; i < width; i += lanes) sum = add_one(sum, first + i, x[i]);
    }
    return sum_over_lanes(sum, lanes);
  }
};

// How many lanes share a row of `width` floats.
inline int lanes_for_row(int64_t width) {
  return power_of_two(ceil_div<int64_t>(width, 16), 1, kWarp);
}

// Scores a query against every codeword: an ADC table.
struct TableBuilder {
  const float* codebook;
  int64_t entries;
  int bits;
  int dsub;
  int lanes;
  bool fours;

  TableBuilder(const Codebook& book, const float* queries, const float* centroids)
      : codebook(book.data),
        entries(book.m * book.ksub),
        bits(std::countr_zero<uint64_t>(book.ksub)),
        dsub(static_cast<int>(book.dsub)),
        lanes(power_of_two(book.dsub / 8, 1, kWarp)),
        fours(in_fours(book.data, dsub) && in_fours(queries, dsub) && in_fours(centroids, dsub)) {}

  // Entries [begin, end), by the whole block.
  __device__ void build(const Query& query, int64_t begin, int64_t end, float* table) const {
    if (fours && dsub == 4) return build_from_fours<1>(query, begin, end, table);
    if (fours && dsub == 8) return build_from_fours<2>(query, begin, end, table);
    for (int64_t first = begin; first < end; first += shift_down(blockDim.x, lanes)) {
      const int64_t own = first + shift_down(threadIdx.x, lanes), entry = min(own, end - 1);
      const int dim = static_cast<int>(entry >> bits) * dsub;
      const float score = query.score(codebook + entry * dsub, dim, dsub, lanes, fours);
      if (own < end && (threadIdx.x & (lanes - 1)) == 0) table[entry] = score;
    }
  }

 private:
  // Codewords this short leave one load in flight a thread, unless entries are unrolled together.
  template <int kFours>
  __device__ void build_from_fours(const Query& query, int64_t begin, int64_t end,
                                   float* table) const {
    constexpr int kTogether = 4 / kFours;
    for (int64_t first = begin + threadIdx.x; first < end; first += kTogether * blockDim.x) {
      Four<float> codewords[kTogether][kFours];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const float* codeword = codebook + min(first + i * blockDim.x, end - 1) * 4 * kFours;
#pragma unroll
        for (int j = 0; j < kFours; ++j) codewords[i][j] = load_four(codeword + 4 * j);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int64_t entry = first + i * blockDim.x;
        if (entry >= end) break;
        float sum = 0;
#pragma unroll
        for (int j = 0; j < kFours; ++j) {
          sum = query.add_four(sum, 4 * (static_cast<int>(entry >> bits) * kFours + j),
                               codewords[i][j]);
        }
        table[entry] = sum;
      }
    }
  }
};

}  // namespace torchpq::cuda
