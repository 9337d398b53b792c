// The grades of many queries against float32 points, as a tiled product. Its sums are those of
// grade_rows with eight lanes, in the same order, so they have the same bits.
#pragma once

#include "kernels/cuda/search/float_queries.cuh"

namespace torchpq::cuda {

// Cycles of a multiprocessor for a query and a row, for each dimension.
constexpr double kTiledCycles = 1 / 64.0;

bool suits_tiles(const FloatQueries& queries, Floats points, int64_t count, int64_t rows);

// `grades` is (count, rows).
void grade_in_tiles(CudaContext& context, const FloatQueries& queries, int count, Floats points,
                    int rows, Grade* grades);

// The same by whichever kernel suits, into scratch memory.
const Grade* grade_all(CudaContext& context, const Search& args, const Points& rows);

}  // namespace torchpq::cuda
