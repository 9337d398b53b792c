#include "kernels/cuda/search/driver.cuh"

namespace torchpq::cuda {
namespace {

// A block a query. Keys swap their halves to sort by row; if there are too many for shared memory,
// they borrow the place of the indices.
__global__ void __launch_bounds__(1024)
    order_by_row_kernel(TopK top, int64_t queries, int64_t count, bool in_shared) {
  for (int64_t query = blockIdx.x; query < queries; query += gridDim.x) {
    int64_t* indices = top.indices + query * top.k;
    int32_t* distances = static_cast<int32_t*>(top.scores) + query * top.k;
    Key* keys = in_shared ? dynamic_shared<Key>() : reinterpret_cast<Key*>(indices);
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
      keys[i] = make_key(static_cast<uint32_t>(indices[i]), distances[i]);
    if (in_shared)
      sort_in_place(dynamic_shared<Key>(), static_cast<int>(count));
    else
      sort_in_place(keys, count);
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
      const Key key = keys[i];
      distances[i] = static_cast<int32_t>(row_of(key));
      indices[i] = distances[i] == INT32_MAX ? -1 : int64_t{grade_of(key)};
    }
  }
}

}  // namespace

void order_by_row(const Job& job, const TopK& top) {
  const int64_t count = std::min(top.k, job.problem.lists.rows), bytes = count * sizeof(Key);
  const bool in_shared = bytes <= job.device.block_shared_bytes;
  launch(job.context, order_by_row_kernel,
         {job.problem.queries, power_of_two(count / 2, kWarp, 1024), in_shared ? bytes : 0}, top,
         job.problem.queries, count, in_shared);
}

}  // namespace torchpq::cuda
