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

template <class Backend>
std::tuple<Tensor, Tensor> pq_attention(const Tensor& queries, const Tensor& key_codes,
                                        const Tensor& value_codes, const Tensor& key_codebook,
                                        const Tensor& value_codebook, const Tensor& starts,
                                        const Tensor& ends, std::optional<double> scale) {
  Call call("pq_attention", "queries", queries);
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

  const Floats rows = operand<Backend>(call, "queries", queries);
  const Tensor output = output_like<Backend>(call, queries, with_last(queries, {values.dim()}));
  const Tensor lse = call.empty(with_last(queries, {}), ScalarType::Float);
  const PqAttention args{rows,
                         batch,
                         heads,
                         queries.size(1) / heads * queries.size(2),
                         leading[2],
                         keys,
                         values,
                         bounds(call, "starts", starts, batch),
                         bounds(call, "ends", ends, batch),
                         factor,
                         output.mutable_data_ptr(),
                         output_data<float>(lse)};
  if (lse.numel() > 0) run<Backend>(call, torchpq::pq_attention, args);
  return {in_dtype_of(call, queries, output), lse};
}

TORCHPQ_REGISTER(pq_attention,
                 "(Tensor queries, Tensor key_codes, Tensor value_codes, Tensor key_codebook, "
                 "Tensor value_codebook, Tensor starts, Tensor ends, float? scale=None) -> "
                 "(Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
