#include "kernels/argmax.h"

#include "ops/backends.h"

namespace torchpq::ops {
namespace {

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

}  // namespace
}  // namespace torchpq::ops
