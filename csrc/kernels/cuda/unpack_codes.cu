#include "kernels/codec.h"
#include "kernels/cuda/codes.cuh"

namespace torchpq {
namespace cuda {
namespace {

__global__ void unpack_codes_kernel(Codes codes, int64_t count, int64_t* indices) {
  codes.open();
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
    indices[i] = codes.at(i / codes.m, static_cast<int>(i % codes.m));
  }
}

}  // namespace
}  // namespace cuda

void unpack_codes(CudaContext& context, const UnpackCodes& args) {
  const int64_t count = args.rows * args.format.m;
  cuda::launch(context, cuda::unpack_codes_kernel, cuda::thread_each(count),
               cuda::Codes(args.codes, args.rows, args.format), count, args.indices);
}

}  // namespace torchpq
