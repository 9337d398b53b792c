#include <cuda_pipeline.h>

#include "kernels/cuda/rows/point_tiles.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kLanes = 8, kPieces = QueryPart<4>::kPieces;
constexpr int kStretch = kLanes * kPieces, kStride = kStretch + 1;  // in Fours; odd, for the banks
constexpr int kEach = 4;                // queries, and rows, to a thread
constexpr int kAcross = 16, kDown = 8;  // threads
constexpr int kTileRows = kAcross * kEach, kTileQueries = kDown * kEach;

struct Matrix {
  const float* values;
  int rows;
};

struct Sums {
  float of[kEach][kEach] = {};

  __device__ void operator+=(const Sums& other) {
    for (int i = 0; i < kEach * kEach; ++i)
      of[i / kEach][i % kEach] += other.of[i / kEach][i % kEach];
  }
};

// A warp a row. Past the matrix they are zeros, which add nothing.
__device__ void load(Four<float>* tile, int height, Matrix from, int first_row, int dim,
                     int first) {
  const int column = first + 4 * lane_id();
  for (int row = warp_id(); row < height; row += blockDim.x / kWarp) {
    Four<float>* to = tile + row * kStride + lane_id();
    if (first_row + row < from.rows && column < dim)
      __pipeline_memcpy_async(to, from.values + int64_t{first_row + row} * dim + column, 16);
    else
      *to = {};
  }
}

// What the lanes [first, first + kCount) of grade_rows would sum, pair by pair.
template <Metric kMetric, int kCount>
__device__ Sums sum_lanes(const Four<float>* queries, const Four<float>* rows, int first) {
  Sums sums;
  if constexpr (kCount > 1) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half)
      sums += sum_lanes<kMetric, kCount / 2>(queries, rows, first + half * kCount / 2);
  } else {
#pragma unroll
    for (int piece = first; piece < first + kStretch; piece += kLanes) {
      Four<float> own[kEach];
      for (int i = 0; i < kEach; ++i) own[i] = queries[i * kDown * kStride + piece];
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        const Four<float> row = rows[j * kAcross * kStride + piece];
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          float part = 0;
          for (int e = 0; e < 4; ++e) part = add_term(part, kMetric, own[i][e], row[e]);
          sums.of[i][j] = piece == first ? part : sums.of[i][j] + part;
        }
      }
    }
  }
  return sums;
}

__global__ void __launch_bounds__(kAcross* kDown, 3)
    grade_tiles_kernel(const __grid_constant__ FloatQueries queries, int count, Matrix points,
                       Grade* grades) {
  const int tiles = ceil_div(count, kTileQueries);
  const int first_query = blockIdx.x % tiles * kTileQueries,
            first_row = blockIdx.x / tiles * kTileRows;
  const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;
  Four<float>* of_queries = dynamic_shared<Four<float>>();
  Four<float>* of_rows = of_queries + kTileQueries * kStride;
  if (threadIdx.x < min(kTileRows, points.rows - first_row))
    prefetch_row(points.values + int64_t{first_row + threadIdx.x} * queries.dim +
                     min(4 * kStretch, queries.dim),
                 max(queries.dim - 4 * kStretch, 0) * sizeof(float));
  Sums totals;
  for (int first = 0; first < queries.dim; first += 4 * kStretch) {
    __syncthreads();
    load(of_queries, kTileQueries, {queries.values, count}, first_query, queries.dim, first);
    load(of_rows, kTileRows, points, first_row, queries.dim, first);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    with_metric(queries.metric, [&](auto metric) {
      totals +=
          sum_lanes<metric, kLanes>(of_queries + down * kStride, of_rows + across * kStride, 0);
    });
  }
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int query = first_query + i / kEach * kDown + down,
              row = first_row + i % kEach * kAcross + across;
    if (query < count && row < points.rows)
      grades[query * points.rows + row] = queries.grade(totals.of[i / kEach][i % kEach]);
  }
}

}  // namespace

bool suits_tiles(const FloatQueries& queries, Floats points, int64_t count, int64_t rows) {
  constexpr int64_t kFewestTiles = 48;  // fewer leave the device idle
  return count >= kTileQueries / 2 && count * rows >= kFewestTiles * kTileQueries * kTileRows &&
         points.dtype == Dtype::kFloat32 && !queries.is_cosine && queries.in_fours() &&
         aligned(points.data, 16) && lanes_for_row(queries.dim, true) == kLanes;
}

void grade_in_tiles(CudaContext& context, const FloatQueries& queries, int count, Floats points,
                    int rows, Grade* grades) {
  tally("tiled");
  launch(context, grade_tiles_kernel,
         {ceil_div(count, kTileQueries) * ceil_div(rows, kTileRows), kAcross * kDown,
          (kTileQueries + kTileRows) * kStride * sizeof(Four<float>)},
         queries, count, {static_cast<const float*>(points.data), rows}, grades);
}

}  // namespace torchpq::cuda
