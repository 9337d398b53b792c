// The float32 scores that decide every result: sums of squared differences, or of products.
// Loops here issue all loads of a round before they branch on anything, so that those overlap.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// Calls body with the metric as a compile-time constant.
template <class Body>
__device__ void with_metric(Metric metric, const Body& body) {
  if (metric == Metric::kL2) return body(std::integral_constant<Metric, Metric::kL2>{});
  body(std::integral_constant<Metric, Metric::kIp>{});
}

__device__ inline float add_term(float sum, Metric metric, float query, float x) {
  return metric == Metric::kIp ? fmaf(query, x, sum) : fmaf(query - x, query - x, sum);
}

__device__ inline float cosine_of(float product, float squared_length) {
  return squared_length == 0 ? 0 * product : product / sqrtf(squared_length);
}

// A row x stands for centroid + x. `centroid` may be null, for zeros.
struct Query {
  const float* values;
  const float* centroid;
  Metric metric;
};

// Neighbouring lanes share a row, kWidth dimensions at a time. This is one lane's part of a stretch
// of stretch(lanes) dimensions from `first`, cut off at `end`.
template <int kWidth>
struct QueryPart {
  static constexpr int kPieces = 4;

  int dims[kPieces];  // where each piece starts; pieces past the end repeat the last one
  bool real[kPieces];
  Piece<float, kWidth> own[kPieces];

  __device__ static int stretch(int lanes) { return kPieces * kWidth * lanes; }

  __device__ QueryPart(const float* query, int first, int end, int lanes) {
    for (int i = 0; i < kPieces; ++i) {
      const int dim = first + kWidth * (i * lanes + (threadIdx.x & (lanes - 1)));
      dims[i] = min(dim, end - kWidth);
      real[i] = dim < end;
      own[i] = load_piece<kWidth>(query + dims[i]);
    }
  }

  // source(i) is the address of a row's i-th piece.
  template <class Source>
  __device__ float score(const float* centroid, Metric metric, const Source& source) const {
    decltype(load_piece<kWidth>(source(0))) row[kPieces];
    Piece<float, kWidth> offset[kPieces];
    for (int i = 0; i < kPieces; ++i) row[i] = load_piece<kWidth>(source(i));
    float sum = 0;
    const auto add = [&](auto metric, auto has_centroid) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        float part = 0;
        for (int j = 0; j < kWidth; ++j) {
          if (!has_centroid)
            part = add_term(part, metric, own[i][j], row[i][j]);
          else if (metric == Metric::kL2)
            part = add_term(part, metric, own[i][j] - offset[i][j], row[i][j]);
          else
            part = add_term(part, metric, own[i][j], offset[i][j] + row[i][j]);
        }
        if (real[i]) sum += part;
      }
    };
    if (centroid == nullptr) {
      with_metric(metric, [&](auto known) { add(known, std::false_type{}); });
    } else {
      for (int i = 0; i < kPieces; ++i)
        offset[i] = load_piece<kWidth>(centroid + static_cast<uint32_t>(dims[i]));
      with_metric(metric, [&](auto known) { add(known, std::true_type{}); });
    }
    return sum;
  }
};

// The score over dimensions [begin, end) of a row whose dimension d is x[d].
template <int kWidth>
__device__ float score_row(const Query& query, const float* x, int begin, int end, int lanes) {
  float sum = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += QueryPart<kWidth>::stretch(lanes)) {
    const QueryPart<kWidth> part(query.values, first, end, lanes);
    sum += part.score(query.centroid, query.metric, [&](int i) { return x + part.dims[i]; });
  }
  return sum_over_lanes(sum, lanes);
}

// Adds to each sum the score of dimensions [dim, dim + dsub) against the codeword at codeword(i).
// The query is read once for all of them. For ip it must have no centroid.
template <int kWidth, Metric kMetric, int kCount, class Codeword>
__device__ void score_codewords(const Query& query, int dim, int dsub, const Codeword& codeword,
                                float (&sums)[kCount]) {
#pragma unroll 1
  for (int offset = 0; offset < dsub; offset += kWidth) {
    Piece<float, kWidth> pieces[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) pieces[i] = load_piece<kWidth>(codeword(i) + offset);
    auto own = load_piece<kWidth>(query.values + dim + offset);
    if (kMetric == Metric::kL2 && query.centroid != nullptr) {
      const auto centroid = load_piece<kWidth>(query.centroid + dim + offset);
      for (int j = 0; j < kWidth; ++j) own.values[j] -= centroid[j];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      for (int j = 0; j < kWidth; ++j) sums[i] = add_term(sums[i], kMetric, own[j], pieces[i][j]);
    }
  }
}

}  // namespace torchpq::cuda
