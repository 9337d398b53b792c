#include "kernels/cuda/attention/spans.cuh"

namespace torchpq {

void pq_attention(CudaContext& context, const PqAttention& args) {
  if (cuda::fits_fragments(args)) return cuda::attend_in_fragments(context, args);
  if (cuda::fits_panels(args)) return cuda::attend_in_panels(context, args);
  if (cuda::fits_tiles(args)) return cuda::attend_in_tiles(context, args);
  cuda::attend_in_float32(context, args);
}

}  // namespace torchpq
