#include "kernels/attention.h"

#include <cmath>

#include "ops/code_arguments.h"
#include "ops/operands.h"
#include "ops/shapes.h"

namespace torchpq::ops {
namespace {

// `leading` is [B, H, N].
template <class Backend>
CodedTokens coded_tokens(Call& call, const std::string& side, const Tensor& codes,
                         const Tensor& codebook, Shape leading) {
  const std::string codes_name = side + "_codes";
  const std::string book_name = side + "_codebook";
  call.check(codebook.dim() == 4 && codebook.size(0) == leading[1] && codebook.size(3) >= 1,
             book_name, " must have shape [H, M, K, dsub] with H = ", leading[1],
             " and dsub >= 1, got ", Described{codebook});
  const CodeFormat format = code_format(call, book_name.c_str(), codebook, 1);
  leading.push_back(format.bytes());
  shaped(call, codes_name.c_str(), codes, "[B, H, N, ceil(M * bits / 8)]", leading);
  return {call.bytes(codes_name.c_str(), codes), format,
          operand<Backend>(call, book_name.c_str(), codebook), codebook.size(3)};
}

const int64_t* bounds(Call& call, const char* name, const Tensor& tensor, int64_t batch) {
  call.check_dims(name, tensor, 1, "[B]");
  call.check_width(name, tensor, batch, "the B of queries");
  return call.int64(name, tensor);
}

// All but the results.
template <class Backend>
PqAttention over_codes(Call& call, const Tensor& queries, const Tensor& key_codes,
                       const Tensor& value_codes, const Tensor& key_codebook,
                       const Tensor& value_codebook, const Tensor& starts, const Tensor& ends,
                       std::optional<double> scale) {
  call.check_dims("queries", queries, 4, "[B, Hq, Q, D]");
  call.check_dims("key_codes", key_codes, 4, "[B, H, N, ceil(M * bits / 8)]");
  call.check(key_codebook.dim() == 4 && key_codebook.size(0) >= 1,
             "key_codebook must have shape [H, M, K, dsub] with H >= 1, got ",
             Described{key_codebook});
  const int64_t batch = queries.size(0);
  const int64_t heads = key_codebook.size(0);
  const Shape leading{batch, heads, key_codes.size(2)};
  call.check(queries.size(1) % heads == 0, "queries must have a multiple of ", heads,
             " heads (the H of key_codebook), got ", Described{queries});
  const CodedTokens keys = coded_tokens<Backend>(call, "key", key_codes, key_codebook, leading);
  const CodedTokens values =
      coded_tokens<Backend>(call, "value", value_codes, value_codebook, leading);
  call.check_width("queries", queries, keys.dim(), "key_codebook's M * dsub");
  const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(keys.dim())));
  call.check(std::isfinite(factor), "scale must be finite, got ", factor);
  return {operand<Backend>(call, "queries", queries),
          batch,
          heads,
          queries.size(1) / heads * queries.size(2),
          leading[2],
          keys,
          values,
          bounds(call, "starts", starts, batch),
          bounds(call, "ends", ends, batch),
          factor,
          nullptr,
          nullptr};
}

template <class Backend>
std::tuple<Tensor, Tensor> pq_attention(const Tensor& queries, const Tensor& key_codes,
                                        const Tensor& value_codes, const Tensor& key_codebook,
                                        const Tensor& value_codebook, const Tensor& starts,
                                        const Tensor& ends, std::optional<double> scale) {
  Call call("pq_attention", "queries", queries);
  PqAttention args = over_codes<Backend>(call, queries, key_codes, value_codes, key_codebook,
                                         value_codebook, starts, ends, scale);
  const Tensor output =
      output_like<Backend>(call, queries, with_last(queries, {args.values.dim()}));
  const Tensor lse = call.empty(with_last(queries, {}), ScalarType::Float);
  args.output = output.mutable_data_ptr();
  args.lse = output_data<float>(lse);
  if (lse.numel() > 0) run<Backend>(call, torchpq::pq_attention, args);
  return {in_dtype_of(call, queries, output), lse};
}

TORCHPQ_REGISTER(pq_attention,
                 "(Tensor queries, Tensor key_codes, Tensor value_codes, Tensor key_codebook, "
                 "Tensor value_codebook, Tensor starts, Tensor ends, float? scale=None) -> "
                 "(Tensor, Tensor)")

// One softmax over the coded tokens and over those of `keys` and `values` that a query `sees`.
template <class Backend>
Tensor _attend_to_cache(const Tensor& queries, const Tensor& key_codes, const Tensor& value_codes,
                        const Tensor& key_codebook, const Tensor& value_codebook,
                        const Tensor& starts, const Tensor& ends, const Tensor& key_basis,
                        const Tensor& value_basis, const Tensor& keys, const Tensor& values,
                        const Tensor& sees, double scale) {
  Call call("_attend_to_cache", "queries", queries);
  PqAttention coded = over_codes<Backend>(call, queries, key_codes, value_codes, key_codebook,
                                          value_codebook, starts, ends, scale);
  call.check_dims("keys", keys, 4, "[B, H, E, D]");
  const int64_t tokens = keys.size(2);
  const auto basis = [&](const char* name, const Tensor& tensor, int64_t dim) {
    return call.float32(name, shaped(call, name, tensor, "[H, D, D]", {coded.heads, dim, dim}));
  };
  const auto exact = [&](const char* name, const Tensor& tensor, int64_t dim) {
    const Shape shape{coded.batch, coded.heads, tokens, dim};
    return operand<Backend>(call, name, shaped(call, name, tensor, "[B, H, E, D]", shape));
  };
  shaped(call, "sees", sees, "[B, Q, E]", {coded.batch, queries.size(2), tokens});
  call.check(sees.scalar_type() == ScalarType::Bool, "sees must be bool, got ", Described{sees});

  const int64_t key_dim = coded.keys.dim();
  const int64_t value_dim = coded.values.dim();
  const Tensor output = output_like<Backend>(call, queries, with_last(queries, {value_dim}));
  const int64_t rows = row_count(queries);
  const TurnQueries turn{coded.queries,
                         coded.batch,
                         coded.heads,
                         coded.rows,
                         key_dim,
                         basis("key_basis", key_basis, key_dim),
                         call.scratch<float>(rows * key_dim)};
  coded.queries.data = turn.turned;
  coded.output = call.scratch<float>(rows * value_dim);
  coded.lse = call.scratch<float>(rows);
  const JoinExactTokens join{
      .queries = turn.queries,
      .batch = coded.batch,
      .heads = coded.heads,
      .rows = coded.rows,
      .positions = queries.size(2),
      .tokens = tokens,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .keys = exact("keys", keys, key_dim),
      .values = exact("values", values, value_dim),
      .sees = static_cast<const bool*>(call.dense("sees", sees, ScalarType::Bool)),
      .coded = coded.output,
      .lse = coded.lse,
      .bases = basis("value_basis", value_basis, value_dim),
      .scale = coded.scale,
      .output = output.mutable_data_ptr()};
  if (rows > 0) {
    run<Backend>(call, turn_queries, turn);
    run<Backend>(call, torchpq::pq_attention, coded);
    run<Backend>(call, join_exact_tokens, join);
  }
  return in_dtype_of(call, queries, output);
}

TORCHPQ_REGISTER(_attend_to_cache,
                 "(Tensor queries, Tensor key_codes, Tensor value_codes, Tensor key_codebook, "
                 "Tensor value_codebook, Tensor starts, Tensor ends, Tensor key_basis, "
                 "Tensor value_basis, Tensor keys, Tensor values, Tensor sees, float scale) -> "
                 "Tensor")

}  // namespace
}  // namespace torchpq::ops
