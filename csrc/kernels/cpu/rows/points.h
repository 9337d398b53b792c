#pragma once

#include "kernels/search.h"

namespace torchpq::TORCHPQ_SET {

// For queries that lie `query_stride` floats apart.
void search_strided(const CpuContext& context, const Search& args, const Points& rows,
                    int64_t query_stride);

}  // namespace torchpq::TORCHPQ_SET
