// Between a lone query and a batch worth the bounded scan's launches, all Hamming distances are
// stored first: each row is then read once for many queries.
#pragma once

#include "kernels/cuda/byte_rows.cuh"
#include "kernels/cuda/search/exact_scan.cuh"

namespace torchpq::cuda {

struct StoredDistances : Scorer {
  static constexpr int kUnroll = Selection::kPerThread;
  static constexpr RowCosts kCosts{.exact_row = 0.25};
  static constexpr uint16_t kNone = UINT16_MAX;  // for padding, and for rows that are masked

  uint16_t* distances;  // (queries, stride)
  int64_t stride;       // the rows, padded to a multiple of 16

  // Of storing and then selecting; infinite if the distances are too many or too large.
  static double cycles(const Device& device, const Problem& problem, int chunks, int step_price);

  __device__ Grade grade(int64_t query, int, uint32_t row, int) const {
    return distances[static_cast<uint32_t>(query * stride) + row];
  }
};

StoredDistances store_distances(CudaContext& context, const ByteRows& queries, int64_t count,
                                const ByteRows& codes, int64_t rows, const bool* mask);

// Results in the order of their rows need no sorting: histograms of the stored distances give the
// k-th, and where each segment of the rows starts to write.
bool suits_counting(const Search& args, const Bits& rows);
void select_by_counting(CudaContext& context, const Search& args, const Bits& rows);

}  // namespace torchpq::cuda
