#pragma once

#include "kernels/knn.h"

namespace torchpq::TORCHPQ_SET {

// knn for queries that lie `query_stride` floats apart.
void strided_knn(const CpuContext& context, const Knn& args, int64_t query_stride);

}  // namespace torchpq::TORCHPQ_SET
