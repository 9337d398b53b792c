#include "kernels/l2norm.h"

#include "ops/backends.h"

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

}  // namespace
}  // namespace torchpq::ops
