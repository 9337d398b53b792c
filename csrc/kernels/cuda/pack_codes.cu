#include "kernels/codec.h"
#include "kernels/cuda/pack.cuh"

namespace torchpq {

void pack_codes(CudaContext& context, const PackCodes& args) {
  cuda::pack(context, args.indices, args.rows, args.format, args.codes);
}

}  // namespace torchpq
