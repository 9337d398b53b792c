// One call of an op: it checks the arguments, makes them dense and allocates the results.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/types.h"
#include "ops/text.h"

namespace torchpq::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

// Prints in an error message as "float32 [3, 4]".
struct Described {
  const Tensor& tensor;
};
std::ostream& operator<<(std::ostream& out, const Described& described);

Shape shape_of(const Tensor& tensor);

// `tensor`'s shape with its last dimension replaced by `tail`.
Shape with_last(const Tensor& tensor, const Shape& tail);

// The number of rows along the last dimension, also when they are empty.
int64_t row_count(const Tensor& tensor);

template <class T>
T* output_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

struct ReleaseGpuMemory {
  void operator()(void* memory) const;
};
using GpuMemory = std::unique_ptr<void, ReleaseGpuMemory>;

// Pointers that a Call hands out are valid while it lives.
class Call {
 public:
  Call(const char* op, const char* first_name, const Tensor& first);

  template <class... Parts>
  void check(bool holds, const Parts&... message) const {
    if (!holds) fail(message...);
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    std::ostringstream text;
    text << "torchpq::" << op_ << ": ";
    (text << ... << message);
    throw std::runtime_error(text.str());
  }

  // `layout` is for the message. One that starts with "[..." admits further leading dimensions.
  void check_dims(const char* name, const Tensor& tensor, int64_t dims, const char* layout) const;
  void check_width(const char* name, const Tensor& tensor, int64_t width, const char* why) const;

  Floats floats(const char* name, const Tensor& tensor);
  Floats floats_or_doubles(const char* name, const Tensor& tensor);
  const float* float32(const char* name, const Tensor& tensor);
  const int64_t* int64(const char* name, const Tensor& tensor);
  const int32_t* int32(const char* name, const Tensor& tensor);
  const uint8_t* bytes(const char* name, const Tensor& tensor);
  const uint8_t* binary_codes(const char* name, const Tensor& tensor);
  const bool* mask(const std::optional<Tensor>& mask, int64_t rows);
  Metric metric(const Text& text) const;
  const void* dense(const char* name, const Tensor& tensor, ScalarType dtype);
  void* in_place(const char* name, const Tensor& tensor);  // of which no copy will do

  Tensor empty(const Shape& shape, ScalarType dtype);
  GpuMemory gpu_memory(int64_t bytes) const;  // on the current device
  void* scratch(int64_t bytes);               // for what passes from one kernel to the next
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch(count * static_cast<int64_t>(sizeof(T))));
  }
  int32_t device_index() const { return device_.index(); }

 private:
  bool fits_in_host(int64_t count, int32_t dtype);
  [[noreturn]] void out_of_memory(const Shape& shape, ScalarType dtype) const;

  const char* op_;
  const char* first_name_;
  torch::stable::Device device_;
  std::vector<Tensor> held_;
  std::vector<GpuMemory> gpu_scratch_;
  double allocated_ = 0;  // bytes
};

}  // namespace torchpq::ops
