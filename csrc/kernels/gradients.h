// What a model does with a few rows of a large table: reading them, scoring them, and the gradients
// of those scores. Every sum has an order that depends on neither threads nor scheduling.
#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// As for nn.Embedding, an id outside the table throws on the CPU and fails an assertion on CUDA.
struct TakeRows {
  const int64_t* ids;  // (count)
  int64_t count;
  const uint8_t* table;  // (rows, bytes)
  int64_t rows;
  int64_t bytes;   // >= 1
  uint8_t* taken;  // (count, bytes)
};

void take_rows(CpuContext& context, const TakeRows& args);
void take_rows(CudaContext& context, const TakeRows& args);

// Each input times its own k rows of the weight, plus their bias. A row outside it gives NaN.
struct RowProducts {
  Floats inputs;  // (count, dim)
  int64_t count;
  int64_t dim;
  const int64_t* picks;  // (count, k)
  int64_t k;
  Floats weight;  // (rows, dim), of the inputs' dtype
  Floats bias;    // (rows), or null
  int64_t rows;
  float* products;  // (count, k)
};

void row_products(CpuContext& context, const RowProducts& args);
void row_products(CudaContext& context, const RowProducts& args);

// The k rows that each query found, and what their scores are worth. A winner stands for the
// centroid of its list plus its row: codewords, or else values times a scale.
struct Winners {
  enum class Kind : uint8_t { kProductCodes, kScalarCodes, kFloats };

  Floats queries;  // (count, dim), as the scores took them: rotated, and unit for the cosine
  int64_t count;
  int64_t dim;
  int64_t k;
  Metric metric;
  const float* upstream;  // (count, k), or null for ones. A winner with 0 is passed over.

  Kind kind;
  Floats rows;             // (count, k, dim) floats, or (count, k, format.bytes()) of codes
  CodeFormat format;       // of codes
  Codebook codebook;       // of product codes
  const float* scales;     // (count, k), or null for ones
  const float* centroids;  // (list_count, dim), or null for zeros
  const int64_t* lists;    // (count, k), or null for list 0
  int64_t list_count;

  constexpr int64_t size() const { return count * k; }

  constexpr float worth(int64_t winner) const { return upstream != nullptr ? upstream[winner] : 1; }
  constexpr float scale(int64_t winner) const { return scales != nullptr ? scales[winner] : 1; }

  constexpr int64_t list(int64_t winner) const {
    const int64_t given = lists != nullptr ? lists[winner] : 0;
    return given >= 0 && given < list_count ? given : 0;
  }
};

// With g the upstream gradient of the score of query q and winner v:
//
//   metric   score          by q           by v                    first     second
//   ip       q . v          first v        first q                 g
//   l2       |q - v|^2      first (q - v)  first (v - q)           2 g
//   cosine   q . v / |v|    first v        first q + second v      g / |v|   -first q . v / |v|^2
struct Slope {
  float first;
  float second;

  static constexpr Slope of_plain(Metric metric, float worth) {
    return {metric == Metric::kL2 ? 2 * worth : worth, 0};
  }

  static constexpr Slope of_cosine(float worth, float product, float length) {
    if (worth == 0 || length == 0) return {0, 0};
    return {worth / length, -(worth / length) * (product / length) / length};
  }

  template <class T>
  constexpr T by_query(Metric metric, T q, T v) const {
    return first * (metric == Metric::kL2 ? q - v : v);
  }

  template <class T>
  constexpr T by_winner(Metric metric, T q, T v) const {
    if (metric == Metric::kIp) return first * q;
    return metric == Metric::kL2 ? first * (v - q) : first * q + second * v;
  }
};

struct QueryGradients {
  Winners winners;
  float* gradients;  // (count, dim)
};

void query_gradients(CpuContext& context, const QueryGradients& args);
void query_gradients(CudaContext& context, const QueryGradients& args);

// For product codes. Under kIp with k = 1 it is the gradient of decoding, whose upstream gradient
// takes the place of the queries.
struct CodebookGradients {
  Winners winners;   // may be none
  float* gradients;  // (m, ksub, dsub)
};

void codebook_gradients(CpuContext& context, const CodebookGradients& args);
void codebook_gradients(CudaContext& context, const CodebookGradients& args);

}  // namespace torchpq
