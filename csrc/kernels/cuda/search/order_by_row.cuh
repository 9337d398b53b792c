// Reorders each query's results by row, for a search that was asked not to sort by distance.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/top_k.h"

namespace torchpq::cuda {

void order_by_row(CudaContext& context, const Device& device, const TopK<int32_t>& top);

}  // namespace torchpq::cuda
