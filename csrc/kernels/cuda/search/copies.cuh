// No bound can rule out a row that ties. But of a list whose rows are all equal, as those of a
// collapsed or zeroed model are, only the first k can be results.
#pragma once

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

// All that a row's score depends on, within its list.
struct RawRows {
  const void* data;  // (rows, bytes)
  int64_t bytes;
  const float* scales = nullptr;  // (rows), if any

  RawRows(const Points& rows)
      : data(rows.values.data), bytes(rows.dim * (rows.values.dtype == Dtype::kFloat32 ? 4 : 2)) {}
  RawRows(const PqCodes& rows) : data(rows.codes), bytes(rows.format.bytes()) {}
  RawRows(const ScalarCodes& rows)
      : data(rows.codes), bytes(rows.format.bytes()), scales(rows.scales) {}
  RawRows(const Bits& rows) : data(rows.codes), bytes(rows.bytes) {}
};

// Ends such lists after k rows, unless a filter or a count tells their rows apart.
void drop_copies(Job& job, const RawRows& rows);

}  // namespace torchpq::cuda
