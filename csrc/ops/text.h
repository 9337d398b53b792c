// A `str` argument of an op. torch's own conversion to std::string leaks a copy on every call.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <string>

namespace torchpq::ops {

struct Text {
  std::string value;
};

}  // namespace torchpq::ops

template <>
struct torch::stable::detail::ToImpl<torchpq::ops::Text> {
  static torchpq::ops::Text call(StableIValue boxed, uint64_t /*version*/, bool /*is_internal*/) {
    auto* handle = to<StringHandle>(boxed);
    const char* data = nullptr;
    size_t length = 0;
    torch_string_c_str(handle, &data);
    torch_string_length(handle, &length);
    torchpq::ops::Text text{{data, length}};
    torch_delete_string(handle);
    return text;
  }
};
