#include "kernels/pq_encode.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
void encode(Call& call, const Tensor& x, const Tensor& codebook, CodeFormat format,
            const Tensor& codes) {
  const PqEncode args{call.floats("x", x), row_count(x), codebook_for(call, codebook, "x", x),
                      format, output_data<uint8_t>(codes)};
  if (args.rows > 0) run<Backend>(call, torchpq::pq_encode, args);
}

template <class Backend>
Tensor pq_encode(const Tensor& x, const Tensor& codebook) {
  Call call("pq_encode", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  const CodeFormat format = codebook_format(call, codebook);
  Tensor codes = call.empty(with_last(x, {format.bytes()}), ScalarType::Byte);
  encode<Backend>(call, x, codebook, format, codes);
  return codes;
}

// pq_encode for k-means: any number of codewords, and int32 [..., M] labels.
template <class Backend>
Tensor _assign(const Tensor& x, const Tensor& codebook) {
  Call call("_assign", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  call.check_dims("codebook", codebook, 3, "[M, K, dsub]");
  call.check(codebook.numel() > 0 && codebook.size(1) <= INT32_MAX,
             "codebook must have no empty dimension and K < 2**31, got ", Described{codebook});
  Tensor labels = call.empty(with_last(x, {codebook.size(0)}), ScalarType::Int);
  encode<Backend>(call, x, codebook, {codebook.size(0), 32}, labels);
  return labels;
}

TORCHPQ_REGISTER(pq_encode, "(Tensor x, Tensor codebook) -> Tensor")
TORCHPQ_REGISTER(_assign, "(Tensor x, Tensor codebook) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
