// The exact scores of rows that stand for centroid + scale * value: scalar codes of 4 or 8 bits,
// and float16 values as 16.
#pragma once

#include "kernels/cuda/scalar_rows.cuh"
#include "kernels/cuda/search/float_queries.cuh"

namespace torchpq::cuda {

// The whole warp reads each row. Neighbouring rows of one list go together, so that their loads are
// in flight at once and share the query and the centroid. kIsScattered: neighbours seldom share a
// list, so any go together, each with its own centroid. The sums are the same.
template <int kBits, bool kIsScattered = false>
class ScaledScorer : public Scorer {
 public:
  static constexpr int kResidentBlocks = 1;

  ScaledScorer(const FloatQueries& queries, const ScalarCodes& stored)
      : queries_(queries),
        stored_(stored),
        bytes_(static_cast<uint32_t>(stored.format.bytes())),
        fours_(queries.in_fours() && whole_words<4>(stored)) {}

  __device__ Grade grade(int64_t query, int list, uint32_t row, int rows) const {
    if (rows > kRunRows && lane_id() < rows) prefetch_row(codes_of(row), bytes_);
    return with_width(fours_, [&](auto width) {
      if (queries_.is_cosine) return grade_as<width, Metric::kCosine>(query, list, row, rows);
      if (queries_.metric == Metric::kL2)
        return grade_as<width, Metric::kL2>(query, list, row, rows);
      return grade_as<width, Metric::kIp>(query, list, row, rows);
    });
  }

 private:
  static constexpr int kRunRows = kBits == 16 || kIsScattered ? 4 : 8;
  static constexpr int kCentroids = kIsScattered ? kRunRows : 1;

  struct Sums {
    float score = 0;
    float squares = 0;  // for the cosine

    template <Metric kMetric>
    __device__ void add(float query, float centroid, float x) {
      if (kMetric == Metric::kL2) {
        score = add_term(score, kMetric, query - centroid, x);
      } else {
        score = fmaf(query, centroid + x, score);
        if (kMetric == Metric::kCosine) squares = fmaf(centroid + x, centroid + x, squares);
      }
    }
  };

  __device__ const uint8_t* codes_of(uint32_t row) const {
    return stored_.codes + uint64_t{row} * bytes_;
  }

  template <int kWidth, Metric kMetric>
  __device__ Grade grade_as(int64_t query, int list, uint32_t row, int rows) const {
    const float scale = __ldg(stored_.scales + row);
    Sums own;
#pragma unroll 1
    for (int first = 0, run; first < rows; first += run) {
      const unsigned others =
          kIsScattered
              ? 0
              : __ballot_sync(kAllLanes, list != __shfl_sync(kAllLanes, list, first)) >> first;
      run = min(rows - first, __ffs(others | 1 << kRunRows) - 1);
      Sums sums[kRunRows];
      add_run<kWidth, kMetric>(query, list, row, scale, first, run, sums);
#pragma unroll
      for (int i = 0; i < kRunRows; ++i) {
        sums[i].score = sum_over_lanes(sums[i].score, kWarp);
        if (kMetric == Metric::kCosine) sums[i].squares = sum_over_lanes(sums[i].squares, kWarp);
        if (lane_id() == first + i) own = sums[i];
      }
    }
    return queries_.grade(kMetric == Metric::kCosine ? cosine_of(own.score, own.squares)
                                                     : own.score);
  }

  // This lane's share of the rows that lanes [first, first + run) hold.
  template <int kWidth, Metric kMetric>
  __device__ void add_run(int64_t query, int list, uint32_t row, float scale, int first, int run,
                          Sums (&sums)[kRunRows]) const {
    constexpr int kPieces = kWidth == 4 ? 3 : 2, kStretch = kWarp * kWidth;
    using Codes = ScalarPiece<kBits, kWidth>;
    const int dim = queries_.dim;
    Query within[kCentroids];
    for (int i = 0; i < kCentroids; ++i)
      within[i] = queries_.at(query, __shfl_sync(kAllLanes, list, first + min(i, run - 1)));
#pragma unroll 1
    for (int start = 0; start < dim; start += kPieces * kStretch) {
      const auto dim_of = [&](int j) { return start + j * kStretch + lane_id() * kWidth; };
      Codes codes[kPieces][kRunRows];
      Piece<float, kWidth> own[kPieces], centroid[kPieces][kCentroids] = {};
#pragma unroll
      for (int i = 0; i < kRunRows; ++i) {
        const uint8_t* from = codes_of(__shfl_sync(kAllLanes, row, first + min(i, run - 1)));
        for (int j = 0; j < kPieces; ++j)
          codes[j][i] = dim_of(j) < dim ? Codes::load(from, dim_of(j)) : Codes{};
      }
      for (int j = 0; j < kPieces; ++j) {
        const int at = min(dim_of(j), dim - kWidth);
        own[j] = load_piece<kWidth>(within[0].values + at);
        for (int i = 0; i < kCentroids && queries_.centroids != nullptr; ++i)
          centroid[j][i] = load_piece<kWidth>(within[i].centroid + at);
      }
      float scales[kRunRows];
      for (int i = 0; i < kRunRows; ++i) scales[i] = __shfl_sync(kAllLanes, scale, first + i);
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        if (dim_of(j) >= dim) break;
#pragma unroll
        for (int i = 0; i < kRunRows; ++i) {
          if (i % 2 == 0 && i >= run) break;
          for (int w = 0; w < kWidth; ++w)
            sums[i].template add<kMetric>(own[j][w], centroid[j][i % kCentroids][w],
                                          codes[j][i].at(w, scales[i]));
        }
      }
    }
  }

  FloatQueries queries_;
  ScalarCodes stored_;
  uint32_t bytes_;
  bool fours_;
};

}  // namespace torchpq::cuda
