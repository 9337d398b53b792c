// Softmax attention over keys and values that are product-quantization codes.
#pragma once

#include <algorithm>

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// Keys or values. Each head has a codebook of its own.
struct CodedTokens {
  const uint8_t* codes;  // (batch, heads, tokens, format.bytes())
  CodeFormat format;
  Floats codebooks;  // (heads, format.m, 2**format.bits, dsub); float32 on the CPU
  int64_t dsub;

  constexpr int64_t dim() const { return format.m * dsub; }
  constexpr int64_t codebook_size() const { return dim() << format.bits; }
};

// Each row attends to the tokens starts[b] to ends[b] - 1 of its sequence and head. The query heads
// that share a head lie side by side, so their queries are simply that head's rows. A row with no
// token gets zeros and -inf. A range outside [0, tokens] throws on the CPU and is clamped on CUDA.
struct PqAttention {
  Floats queries;  // (batch, heads, rows, keys.dim()); float32 on the CPU
  int64_t batch;
  int64_t heads;
  int64_t rows;
  int64_t tokens;  // may be 0
  CodedTokens keys;
  CodedTokens values;
  const int64_t* starts;  // (batch)
  const int64_t* ends;    // (batch)
  float scale;
  void* output;  // (batch, heads, rows, values.dim()), of the queries' dtype
  float* lse;    // (batch, heads, rows): the natural log of the softmax's denominator
};

void pq_attention(CpuContext& context, const PqAttention& args);
void pq_attention(CudaContext& context, const PqAttention& args);

// Into how many splits to cut each range, so that `tasks` become about `wanted`. Their partial sums
// are the only scratch, which therefore does not grow with the context.
constexpr int64_t attention_splits(int64_t tokens, int64_t least_tokens, int64_t tasks,
                                   int64_t wanted) {
  return std::max<int64_t>(std::min(tokens / least_tokens, wanted / tasks), 1);
}

}  // namespace torchpq
