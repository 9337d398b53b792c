#include "kernels/cuda/encode/stream.cuh"
#include "kernels/cuda/search/float_queries.cuh"

namespace torchpq::cuda {
namespace {

// The rivals that lane t found for a row, numbered from 0.
struct RivalList {
  Rivals rivals;
  int t;

  __device__ int size(int products) const {
    return __popc(rivals.columns) *
           (rivals.others == Rivals::kAll ? products : 1 + (rivals.others != Rivals::kNone));
  }

  __device__ int at(int index) const {
    const int columns = __popc(rivals.columns), turn = index / columns;
    const int product = rivals.others == Rivals::kAll ? turn
                        : turn == 0                   ? rivals.product
                                                      : rivals.others;
    return product * kCodewordsAtOnce +
           index_of_bit(__fns(rivals.columns, 0, index % columns + 1), t);
  }
};

// By a whole warp, with the search's own sums.
__device__ uint32_t nearest_rival(const Stream& stream, const FloatQueries& queries, int lanes,
                                  int64_t row, int count) {
  Key best = kNoKey;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp) {
    int index = min(first + lane_id(), count - 1), codeword = 0;
    for (int t = 0; t < 4; ++t) {
      const RivalList list{stream.rivals[4 * row + t], t};
      const int size = list.size(stream.products);
      if (index >= 0 && index < size) codeword = min(list.at(index), int(stream.job.count) - 1);
      index -= size;
    }
    const int real = min(count - first, kWarp);
    const Grade grade = grade_rows(queries, row, real, lanes, stream.fours, [&](const auto& part) {
      return [&](int holder) {
        const float* own =
            stream.job.codewords + __shfl_sync(kAllLanes, codeword, holder) * stream.job.dim;
        return part.score(nullptr, Metric::kL2, [&](int i) { return own + part.dims[i]; });
      };
    });
    if (lane_id() < real) best = min(best, make_key(grade, codeword));
  }
  const Grade least = __reduce_min_sync(kAllLanes, grade_of(best));
  return __reduce_min_sync(kAllLanes, grade_of(best) == least ? row_of(best) : ~0u);
}

// A warp for eight rows.
__global__ void settle_rivals_kernel(const __grid_constant__ Stream stream,
                                     const __grid_constant__ FloatQueries queries, int lanes) {
  const Assignment& job = stream.job;
  const int64_t row = grid_thread() / 4;
  const RivalList own{row < job.rows ? stream.rivals[grid_thread()] : Rivals{}, lane_id() % 4};
  const int count = sum_over_lanes(own.size(stream.products), 4);
  if (count == 1 && own.rivals.columns != 0) job.labels.set(row * job.m + job.sub, own.at(0));
  for (unsigned open = __ballot_sync(kAllLanes, count > 1 && own.t == 0); open != 0;
       open &= open - 1) {
    const int lane = __ffs(open) - 1;
    const uint32_t label = nearest_rival(stream, queries, lanes, __shfl_sync(kAllLanes, row, lane),
                                         __shfl_sync(kAllLanes, count, lane));
    if (lane_id() == lane) job.labels.set(row * job.m + job.sub, label);
  }
}

}  // namespace

void settle_rivals(CudaContext& context, const Stream& stream) {
  const FloatQueries queries(stream.job.x, nullptr, stream.job.dim, Metric::kL2);
  launch(context, settle_rivals_kernel, thread_each(4 * stream.job.rows), stream, queries,
         lanes_for_row(queries.dim, stream.fours));
}

}  // namespace torchpq::cuda
