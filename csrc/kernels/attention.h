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

// A cache's codes stand for their codewords times a basis, and it keeps some tokens as they are. So
// its step turns the queries, attends to the codes, and joins the exact tokens. What passes between
// the three has the queries' dtype, and on the CPU all is float32.

// Each query times the transpose of its head's basis.
struct TurnQueries {
  Floats queries;  // (batch, heads, rows, dim)
  int64_t batch;
  int64_t heads;
  int64_t rows;
  int64_t dim;
  const float* bases;  // (heads, dim, dim)
  void* turned;        // as the queries
};

void turn_queries(CpuContext& context, const TurnQueries& args);
void turn_queries(CudaContext& context, const TurnQueries& args);

// To the softmax over the exact tokens, all coded ones are one more: its logit is `lse`, and its
// value `coded` times the basis. A token that a row does not see may hold anything.
struct JoinExactTokens {
  Floats queries;  // (batch, heads, rows, key_dim), not turned
  int64_t batch;
  int64_t heads;
  int64_t rows;
  int64_t positions;  // the queries of one query head
  int64_t tokens;     // may be 0
  int64_t key_dim;
  int64_t value_dim;
  Floats keys;         // (batch, heads, tokens, key_dim)
  Floats values;       // (batch, heads, tokens, value_dim)
  const bool* sees;    // (batch, positions, tokens)
  const void* coded;   // pq_attention's output
  const float* lse;    // and its lse
  const float* bases;  // (heads, value_dim, value_dim)
  float scale;
  void* output;  // as `coded`

  constexpr const bool* seen_by(int64_t row) const {
    return sees + (row / (heads * rows) * positions + row % positions) * tokens;
  }
};

void join_exact_tokens(CpuContext& context, const JoinExactTokens& args);
void join_exact_tokens(CudaContext& context, const JoinExactTokens& args);

// Into how many splits to cut each range, so that `tasks` become about `wanted`. Their partial sums
// are the only scratch, which therefore does not grow with the context.
constexpr int64_t attention_splits(int64_t tokens, int64_t least_tokens, int64_t tasks,
                                   int64_t wanted) {
  return std::max<int64_t>(std::min(tokens / least_tokens, wanted / tasks), 1);
}

}  // namespace torchpq
