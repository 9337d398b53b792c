// Floating-point arguments and results, in the dtypes that kernels take.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "kernels/gradients.h"
#include "ops/backends.h"
#include "ops/shapes.h"

namespace torchpq::ops {

// For kernels that on the CPU take float32 alone. On CUDA a conversion would be a launch of its
// own.
template <class Backend>
Floats operand(Call& call, const char* name, const Tensor& tensor) {
  if constexpr (std::is_same_v<Backend, Cuda>) return call.floats(name, tensor);
  return {call.float32(name, tensor), Dtype::kFloat32};
}

// What such a kernel writes, for a result in the dtype of `input`.
template <class Backend>
Tensor output_like(Call& call, const Tensor& input, const Shape& shape) {
  return call.empty(shape, std::is_same_v<Backend, Cuda> ? input.scalar_type() : ScalarType::Float);
}

inline Tensor in_dtype_of(Call& call, const Tensor& input, const Tensor& output) {
  if (output.scalar_type() == input.scalar_type()) return output;
  Tensor narrow = call.empty(shape_of(output), input.scalar_type());
  torch::stable::copy_(narrow, output);
  return narrow;
}

// All but the rows to pick, and the products.
inline RowProducts linear_layer(Call& call, const Tensor& x, const Tensor& weight,
                                const std::optional<Tensor>& bias) {
  call.check_dims("weight", weight, 2, "[N, D]");
  call.check_width("x", x, weight.size(1), "that of weight");
  const auto alike = [&](const char* name, const Tensor& tensor) {
    if (x.scalar_type() == weight.scalar_type()) return call.floats(name, tensor);
    return Floats{call.float32(name, tensor), Dtype::kFloat32};
  };
  RowProducts args{};
  args.inputs = alike("x", x);
  args.count = row_count(x);
  args.dim = x.size(-1);
  args.weight = alike("weight", weight);
  args.rows = weight.size(0);
  if (bias) args.bias = call.floats("bias", shaped(call, "bias", *bias, "[N]", {args.rows}));
  return args;
}

}  // namespace torchpq::ops
