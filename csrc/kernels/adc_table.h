#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The score of each sub-vector of each query against each of its codewords.
struct AdcTable {
  const float* queries;  // (count, m * dsub)
  int64_t count;
  Codebook codebook;
  Metric metric;
  float* table;  // (count, m, ksub)
};

void adc_table(CpuContext& context, const AdcTable& args);
void adc_table(CudaContext& context, const AdcTable& args);

}  // namespace torchpq
