#include "kernels/codec.h"
#include "kernels/cuda/tables.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 256;

__global__ void adc_table_kernel(const __grid_constant__ AdcTable args,
                                 const __grid_constant__ PlainTable plain, int64_t block_entries) {
  const int64_t parts = ceil_div(plain.entries(), block_entries);
  for (int64_t item = blockIdx.x; item < args.count * parts; item += gridDim.x) {
    const int64_t query = item / parts, begin = item % parts * block_entries;
    plain.build({args.queries + query * args.codebook.dim(), nullptr, args.metric}, begin,
                min(begin + block_entries, plain.entries()), args.table + query * plain.entries());
  }
}

}  // namespace
}  // namespace cuda

void adc_table(CudaContext& context, const AdcTable& args) {
  cuda::narrow_size(args.codebook.dim(), "M * dsub");
  const cuda::PlainTable plain(args.codebook, args.queries, nullptr);
  const int64_t block_entries =
      cuda::PlainTable::kRun * std::max<int64_t>(64 / args.codebook.dsub, 1);
  cuda::launch(context, cuda::adc_table_kernel,
               {args.count * ceil_div(plain.entries(), block_entries), cuda::kThreads}, args, plain,
               block_entries);
}

}  // namespace torchpq
