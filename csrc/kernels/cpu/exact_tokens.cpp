// What a cache's step adds to pq_attention.
#include <cfloat>

#include "kernels/attention.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/simd/exponential.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr int64_t kAtOnce = 4;

// Of `query` with each of `count` rows.
void multiply(const float* query, const float* rows, int64_t count, int64_t dim, float* products) {
  for (int64_t first = 0; first < count; first += kAtOnce) {
    std::array<const float*, kAtOnce> some;
    for (int64_t i = 0; i < kAtOnce; ++i) some[i] = rows + std::min(first + i, count - 1) * dim;
    const auto scores = scores_of<Metric::kIp>(query, some, dim);
    std::copy_n(scores.begin(), std::min(kAtOnce, count - first), products + first);
  }
}

// Adds each of `count` rows times its weight. A row of no weight may hold anything.
void add_weighted(const float* rows, const float* weights, int64_t count, int64_t dim,
                  float* sums) {
  for (int64_t row = 0; row < count; ++row) {
    if (weights[row] == 0) continue;
    const F32 weight = splat(weights[row]);
    for_each_vector(dim, [&](int64_t i, auto lanes) {
      const F32 values = load_floats(rows + row * dim + i, lanes);
      store(sums + i, multiply_add(weight, values, load<F32>(sums + i)));
    });
  }
}

// Turns logits, which are padded with -inf to whole vectors, into their softmax.
void weigh(float* logits, int64_t padded) {
  float top = -FLT_MAX;
  for (int64_t i = 0; i < padded; ++i) top = greater(logits[i], top);
  F32 totals{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const F32 weights = exponential(load<F32>(logits + i) - top);
    store(logits + i, weights);
    totals += weights;
  }
  const float total = reduce(totals, plus);
  if (total == 0) return;
  for (int64_t i = 0; i < padded; ++i) logits[i] /= total;
}

}  // namespace

void turn_queries(const CpuContext& context, const TurnQueries& args) {
  const int64_t dim = args.dim;
  for_each_item(context, args.batch * args.heads * args.rows, dim * dim / kLanes, [&](int64_t row) {
    multiply(static_cast<const float*>(args.queries.data) + row * dim,
             args.bases + row / args.rows % args.heads * dim * dim, dim, dim,
             static_cast<float*>(args.turned) + row * dim);
  });
}

void join_exact_tokens(const CpuContext& context, const JoinExactTokens& args) {
  const int64_t dim = args.value_dim;
  const int64_t tokens = args.tokens;
  const int64_t padded = round_up(tokens + 1, kLanes);
  const int64_t cycles = (tokens * (args.key_dim + dim) + dim * dim) / kLanes;
  for_each_range(context, args.batch * args.heads * args.rows, cycles, [&](Range own) {
    const Buffer<float> weights(padded);  // of the exact tokens, and then of all coded ones
    const Buffer<float> coded(dim);
    const Buffer<float> sums(round_up(dim, kLanes));
    for (int64_t row = own.begin; row < own.end; ++row) {
      const int64_t stream = row / args.rows;
      multiply(static_cast<const float*>(args.queries.data) + row * args.key_dim,
               static_cast<const float*>(args.keys.data) + stream * tokens * args.key_dim, tokens,
               args.key_dim, weights.data());
      const bool* sees = args.seen_by(row);
      for (int64_t i = 0; i < padded; ++i) {
        weights[i] = i < tokens && sees[i] ? weights[i] * args.scale : -kInfinity;
      }
      weights[tokens] = args.lse[row];
      weigh(weights.data(), padded);

      const float* from_codes = static_cast<const float*>(args.coded) + row * dim;
      for (int64_t i = 0; i < dim; ++i) coded[i] = from_codes[i] * weights[tokens];
      std::fill_n(sums.data(), round_up(dim, kLanes), 0.F);
      add_weighted(args.bases + stream % args.heads * dim * dim, coded.data(), dim, dim,
                   sums.data());
      add_weighted(static_cast<const float*>(args.values.data) + stream * tokens * dim,
                   weights.data(), tokens, dim, sums.data());
      std::copy_n(sums.data(), dim, static_cast<float*>(args.output) + row * dim);
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
