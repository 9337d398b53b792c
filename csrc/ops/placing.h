// What is done to vectors before they are searched for or encoded.
#pragma once

#include "kernels/rowwise.h"
#include "ops/backends.h"

namespace torchpq::ops {

template <class Backend>
Tensor normalized(Call& call, const char* name, const Tensor& x) {
  call.check_dims(name, x, 1, "[..., D]");
  const float* values = call.float32(name, x);
  Tensor unit = call.empty(shape_of(x), ScalarType::Float);
  const Normalize args{values, row_count(x), x.size(-1), output_data<float>(unit)};
  if (unit.numel() > 0) run<Backend>(call, normalize, args);
  return unit;
}

template <class Backend>
Tensor rotated(Call& call, const char* name, const Tensor& x, const Tensor& rotation) {
  call.check(rotation.dim() == 2 && rotation.numel() > 0,
             "rotation must have shape [W, D] with W, D >= 1, got ", Described{rotation});
  call.check_width(name, x, rotation.size(1), "that of rotation");
  Rotate args{call.float32(name, x), call.float32("rotation", rotation),
              row_count(x),          rotation.size(1),
              rotation.size(0),      nullptr};
  Tensor result = call.empty(with_last(x, {args.outputs}), ScalarType::Float);
  args.rotated = output_data<float>(result);
  if (args.rows > 0) run<Backend>(call, rotate, args);
  return result;
}

}  // namespace torchpq::ops
