#include "kernels/lsh_encode.h"

#include "ops/backends.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor lsh_encode(const Tensor& x) {
  Call call("lsh_encode", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  Tensor codes = call.empty(with_last(x, {ceil_div<int64_t>(x.size(-1), 8)}), ScalarType::Byte);
  const LshEncode args{call.floats("x", x), row_count(x), x.size(-1), output_data<uint8_t>(codes)};
  if (codes.numel() > 0) run<Backend>(call, torchpq::lsh_encode, args);
  return codes;
}

TORCHPQ_REGISTER(lsh_encode, "(Tensor x) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
