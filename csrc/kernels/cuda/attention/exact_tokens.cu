// What a cache's step adds to pq_attention. Both kernels are short beside it.
#include "kernels/attention.h"
#include "kernels/cuda/device.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 4 * kWarp;

// By a whole warp.
template <class T>
__device__ float dot(const T* query, Floats others, int64_t other, int dim) {
  float sum = 0;
  with_elements(others, [&](const auto* all) {
#pragma unroll 4
    for (int i = lane_id(); i < dim; i += kWarp) sum = fmaf(query[i], all[other * dim + i], sum);
  });
  return sum_over_lanes(sum, kWarp);
}

// A warp for each channel of each row.
template <class T>
__global__ void turn_queries_kernel(const __grid_constant__ TurnQueries args, int dim) {
  for (int64_t item = grid_thread() / kWarp; item < args.batch * args.heads * args.rows * dim;
       item += grid_threads() / kWarp) {
    const int64_t row = item / dim, head = row / args.rows % args.heads;
    const float sum = dot(static_cast<const T*>(args.queries.data) + row * dim,
                          {args.bases, Dtype::kFloat32}, head * dim + item % dim, dim);
    if (lane_id() == 0) static_cast<T*>(args.turned)[item] = T(sum);
  }
}

// A thread's channel of a row's softmax in progress.
struct Weighted {
  float top, total, sum;
};

template <class T>
__device__ Weighted start_from_codes(const JoinExactTokens& args, int64_t row, int channel) {
  const int64_t dim = args.value_dim;
  const T* coded = static_cast<const T*>(args.coded) + row * dim;
  const float* column = args.bases + row / args.rows % args.heads * dim * dim + channel;
  float sum = 0;
#pragma unroll 16
  for (int64_t i = 0; i < dim; ++i) sum = fmaf(coded[i], column[i * dim], sum);
  const float top = fmaxf(args.lse[row], -FLT_MAX), total = expf(args.lse[row] - top);
  return {top, total, total * sum};
}

// Adds up to kThreads tokens from `first` on. By a whole block.
template <class T>
__device__ void add_tokens(const JoinExactTokens& args, int64_t row, int channel, int64_t first,
                           Weighted& own) {
  __shared__ float logits[kThreads];
  const int count = static_cast<int>(min(args.tokens - first, int64_t{kThreads}));
  const int dim = static_cast<int>(args.key_dim);
  const int64_t token = row / args.rows * args.tokens + first;
  const bool* sees = args.seen_by(row) + first;
  __syncthreads();
#pragma unroll 4
  for (int i = warp_id(); i < count; i += kThreads / kWarp) {
    const float product =
        dot(static_cast<const T*>(args.queries.data) + row * dim, args.keys, token + i, dim);
    if (lane_id() == 0) logits[i] = sees[i] ? product * args.scale : -INFINITY;
  }
  __syncthreads();
  float top = own.top;
  for (int i = lane_id(); i < count; i += kWarp) top = fmaxf(top, logits[i]);
  top = max_over_lanes<kWarp>(top);
  const float shrink = expf(own.top - top);
  own = {top, own.total * shrink, own.sum * shrink};
  with_elements(args.values, [&](const auto* values) {
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const float weight = expf(logits[i] - top);
      const float value = values[(token + i) * args.value_dim + channel];
      own.total += weight;
      own.sum = fmaf(weight, sees[i] ? value : 0, own.sum);
    }
  });
}

// A block for each kThreads channels of each row.
template <class T>
__global__ void join_exact_tokens_kernel(const __grid_constant__ JoinExactTokens args, int dim) {
  const int stretches = ceil_div(dim, kThreads);
  for (int64_t item = blockIdx.x; item < args.batch * args.heads * args.rows * stretches;
       item += gridDim.x) {
    const int64_t row = item / stretches;
    const int wanted = item % stretches * kThreads + threadIdx.x, channel = min(wanted, dim - 1);
    Weighted own = start_from_codes<T>(args, row, channel);
    for (int64_t first = 0; first < args.tokens; first += kThreads)
      add_tokens<T>(args, row, channel, first, own);
    if (wanted < dim)
      static_cast<T*>(args.output)[row * dim + channel] =
          T(own.total == 0 ? 0 : own.sum / own.total);
  }
}

}  // namespace
}  // namespace cuda

void turn_queries(CudaContext& context, const TurnQueries& args) {
  using namespace cuda;
  const int dim = narrow_size(args.dim, "D");
  with_elements(args.queries, [&]<class T>(const T*) {
    launch(context, turn_queries_kernel<T>,
           thread_each(args.batch * args.heads * args.rows * dim * kWarp), args, dim);
  });
}

void join_exact_tokens(CudaContext& context, const JoinExactTokens& args) {
  using namespace cuda;
  const int dim = narrow_size(args.value_dim, "D'");
  with_elements(args.queries, [&]<class T>(const T*) {
    launch(context, join_exact_tokens_kernel<T>,
           {args.batch * args.heads * args.rows * ceil_div(dim, kThreads), kThreads}, args, dim);
  });
}

}  // namespace torchpq
