// Checks a whole shape at once.
#pragma once

#include "ops/call.h"

namespace torchpq::ops {

// Returns its argument, which therefore may not be a temporary. `layout` is for the message.
const Tensor& shaped(const Call&, const char*, Tensor&&, const char*, const Shape&) = delete;
inline const Tensor& shaped(const Call& call, const char* name, const Tensor& tensor,
                            const char* layout, const Shape& wanted) {
  if (shape_of(tensor) == wanted) return tensor;
  std::string sizes;
  for (const int64_t size : wanted) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  call.fail(name, " must have shape ", layout, " = [", sizes, "], got ", Described{tensor});
}

}  // namespace torchpq::ops
