#include "kernels/rowwise.h"

#include "ops/placing.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor l2norm(const Tensor& x, bool squared) {
  Call call("l2norm", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  const Floats values = call.floats_or_doubles("x", x);
  Tensor norms = call.empty(
      with_last(x, {}), values.dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float);
  const L2norm args{values, row_count(x), x.size(-1), squared, norms.mutable_data_ptr()};
  if (args.rows > 0) run<Backend>(call, torchpq::l2norm, args);
  return norms;
}

TORCHPQ_REGISTER(l2norm, "(Tensor x, bool squared=False) -> Tensor")

template <class Backend>
Tensor _normalize(const Tensor& x) {
  Call call("_normalize", "x", x);
  return normalized<Backend>(call, "x", x);
}

TORCHPQ_REGISTER(_normalize, "(Tensor x) -> Tensor")

template <class Backend>
Tensor _rotate(const Tensor& x, const Tensor& rotation) {
  Call call("_rotate", "x", x);
  return rotated<Backend>(call, "x", x, rotation);
}

TORCHPQ_REGISTER(_rotate, "(Tensor x, Tensor rotation) -> Tensor")

template <class Backend>
Tensor argmax(const Tensor& x) {
  Call call("argmax", "x", x);
  call.check(x.dim() >= 1 && x.size(-1) >= 1, "x must have shape [..., D] with D >= 1, got ",
             Described{x});
  Tensor indices = call.empty(with_last(x, {}), ScalarType::Long);
  const Argmax args{call.floats_or_doubles("x", x), row_count(x), x.size(-1),
                    output_data<int64_t>(indices)};
  if (args.rows > 0) run<Backend>(call, torchpq::argmax, args);
  return indices;
}

TORCHPQ_REGISTER(argmax, "(Tensor x) -> Tensor")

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
