#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// From a flat index over broadcast dimensions to the flat batch of one operand.
struct BatchMap {
  static constexpr int kMaxDims = 16;
  int dims = 0;  // innermost first
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};

  constexpr int64_t operator[](int64_t batch) const {
    int64_t own = 0;
    for (int dim = 0; dim < dims; ++dim) {
      own += batch % sizes[dim] * strides[dim];
      batch /= sizes[dim];
    }
    return own;
  }
};

// For each query and row, the float32 sum of the table entries that the row's codes name.
// Broadcasting copies nothing: batch b reads table batch table_of[b] and codes batch codes_of[b].
struct AdcScan {
  Floats table;          // (table batches, queries, m, 2**bits)
  const uint8_t* codes;  // (codes batches, rows, format.bytes())
  int64_t batches;
  BatchMap table_of;
  BatchMap codes_of;
  int64_t queries;
  int64_t rows;
  CodeFormat format;
  float* scores;  // (batches, queries, rows)
};

void adc_scan(CpuContext& context, const AdcScan& args);
void adc_scan(CudaContext& context, const AdcScan& args);

}  // namespace torchpq
