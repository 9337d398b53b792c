#include "kernels/adc_table.h"
#include "kernels/cuda/scoring.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 256;

__global__ void adc_table_kernel(const __grid_constant__ AdcTable args,
                                 const __grid_constant__ TableBuilder builder,
                                 int64_t block_entries) {
  const int64_t parts = ceil_div(builder.entries, block_entries);
  for (int64_t item = blockIdx.x; item < args.count * parts; item += gridDim.x) {
    const int64_t query = item / parts, begin = item % parts * block_entries;
    builder.build({args.queries + query * args.codebook.dim(), nullptr, args.metric}, begin,
                  min(begin + block_entries, builder.entries),
                  args.table + query * builder.entries);
  }
}

}  // namespace
}  // namespace cuda

void adc_table(CudaContext& context, const AdcTable& args) {
  cuda::narrow_size(args.codebook.dim(), "M * dsub");
  const cuda::TableBuilder builder(args.codebook, args.queries, nullptr);
  const int64_t block_entries = 8 * cuda::kThreads / builder.lanes;
  cuda::launch(context, cuda::adc_table_kernel,
               {args.count * ceil_div(builder.entries, block_entries), cuda::kThreads}, args,
               builder, block_entries);
}

}  // namespace torchpq
