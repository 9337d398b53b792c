#include "ops/call.h"

#include <sys/sysinfo.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <string_view>

// Weak, so that a CUDA build also loads beside a CPU-only torch.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] AOTITorchError
aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** memory);
[[gnu::weak, gnu::visibility("default")]] AOTITorchError
aoti_torch_cuda_caching_allocator_raw_delete(void* memory);
}

namespace torchpq::ops {
namespace {

const char* dtype_name(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Float:
      return "float32";
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Bool:
      return "bool";
    default:
      return torch::headeronly::toString(dtype);
  }
}

std::optional<Dtype> kernel_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBfloat16;
    case ScalarType::Double:
      return Dtype::kFloat64;
    default:
      return std::nullopt;
  }
}

bool is_narrow_float(const Tensor& tensor) {
  return kernel_dtype(tensor).value_or(Dtype::kFloat64) != Dtype::kFloat64;
}

constexpr const char* kNeedsNarrowFloat =
    " must be float32, float16 or bfloat16 (convert it with .float()), got ";

std::string device_name(const torch::stable::Device& device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "cpu";
}

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Described& described) {
  return out << dtype_name(described.tensor.scalar_type()) << ' '
             << shape_text(shape_of(described.tensor));
}

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

Shape with_last(const Tensor& tensor, const Shape& tail) {
  Shape shape = shape_of(tensor);
  shape.pop_back();
  shape.insert(shape.end(), tail.begin(), tail.end());
  return shape;
}

int64_t row_count(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  int64_t rows = 1;
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) rows *= sizes[dim];
  return rows;
}

Call::Call(const char* op, const char* first_name, const Tensor& first)
    : op_(op), first_name_(first_name), device_(first.device()) {}

void Call::check_dims(const char* name, const Tensor& tensor, int64_t dims,
                      const char* layout) const {
  const bool batched = std::string_view(layout).starts_with("[...");
  check(batched ? tensor.dim() >= dims : tensor.dim() == dims, name, " must have shape ", layout,
        ", got ", Described{tensor});
}

void Call::check_width(const char* name, const Tensor& tensor, int64_t width,
                       const char* why) const {
  if (tensor.dim() >= 1 && tensor.size(-1) == width) return;
  const bool is_transposed = tensor.dim() == 2 && tensor.size(0) == width;
  check(false, name, " must have a last dimension of ", width, " (", why, "), got ",
        Described{tensor}, is_transposed ? "; it looks transposed, so pass its .T" : "");
}

Floats Call::floats(const char* name, const Tensor& tensor) {
  check(is_narrow_float(tensor), name, kNeedsNarrowFloat, Described{tensor});
  return floats_or_doubles(name, tensor);
}

Floats Call::floats_or_doubles(const char* name, const Tensor& tensor) {
  const std::optional<Dtype> dtype = kernel_dtype(tensor);
  check(dtype.has_value(), name, " must be float32, float16, bfloat16 or float64, got ",
        Described{tensor});
  return {dense(name, tensor, tensor.scalar_type()), dtype.value_or(Dtype::kFloat32)};
}

const float* Call::float32(const char* name, const Tensor& tensor) {
  check(is_narrow_float(tensor), name, kNeedsNarrowFloat, Described{tensor});
  return static_cast<const float*>(dense(name, tensor, ScalarType::Float));
}

const int64_t* Call::int64(const char* name, const Tensor& tensor) {
  constexpr ScalarType kIntegers[] = {ScalarType::Long, ScalarType::Int, ScalarType::Short,
                                      ScalarType::Char, ScalarType::Byte};
  check(std::ranges::count(kIntegers, tensor.scalar_type()) > 0, name,
        " must hold integers (int64 or narrower), got ", Described{tensor});
  return static_cast<const int64_t*>(dense(name, tensor, ScalarType::Long));
}

const int32_t* Call::int32(const char* name, const Tensor& tensor) {
  check(tensor.scalar_type() == ScalarType::Int, name, " must be int32, got ", Described{tensor});
  return static_cast<const int32_t*>(dense(name, tensor, ScalarType::Int));
}

const uint8_t* Call::bytes(const char* name, const Tensor& tensor) {
  check(tensor.scalar_type() == ScalarType::Byte, name, " must be uint8, got ", Described{tensor});
  return static_cast<const uint8_t*>(dense(name, tensor, ScalarType::Byte));
}

const uint8_t* Call::binary_codes(const char* name, const Tensor& tensor) {
  check(tensor.scalar_type() != ScalarType::Char, name, " must be uint8, got ", Described{tensor},
        "; convert sentence-transformers' signed \"binary\" codes with (", name,
        ".short() + 128).byte()");
  return bytes(name, tensor);
}

const bool* Call::mask(const std::optional<Tensor>& mask, int64_t rows) {
  if (!mask) return nullptr;
  check(mask->scalar_type() == ScalarType::Bool && mask->dim() == 1 && mask->size(0) == rows,
        "mask must be bool [", rows, "], one entry for each row, got ", Described{*mask});
  return static_cast<const bool*>(dense("mask", *mask, ScalarType::Bool));
}

Metric Call::metric(const Text& text) const {
  const std::string& name = text.value;
  check(name == "l2" || name == "ip", R"(metric must be "l2" or "ip", got ")", name, '"');
  return name == "l2" ? Metric::kL2 : Metric::kIp;
}

// Linux hands out more memory than it has, and kills the process once that is written to.
bool Call::fits_in_host(int64_t count, int32_t dtype) {
  constexpr double kSurelyFits = 1 << 28;
  allocated_ +=
      static_cast<double>(count) * static_cast<double>(aoti_torch_dtype_element_size(dtype));
  struct sysinfo host{};
  return allocated_ <= kSurelyFits || sysinfo(&host) != 0 ||
         allocated_ <= static_cast<double>(host.totalram + host.totalswap) * host.mem_unit;
}

Tensor Call::empty(const Shape& shape, ScalarType dtype) {
  Shape strides(shape.size());
  int64_t stride = 1;
  bool overflows = false;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    overflows |= __builtin_mul_overflow(stride, std::max<int64_t>(shape[dim], 1), &stride);
  }
  // The shim's own call, as torch::stable::empty looks its op up by name each time.
  AtenTensorHandle handle = nullptr;
  const auto shim_dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const int32_t device_type =
      device_.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  if (!overflows && (device_.is_cuda() || fits_in_host(stride, shim_dtype)) &&
      aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), shim_dtype,
                               device_type, device_.index(), &handle) == AOTI_TORCH_SUCCESS) {
    return Tensor(handle);
  }
  out_of_memory(shape, dtype);
}

// The stable ABI drops the cause, and batch-size finders look for these words.
void Call::out_of_memory(const Shape& shape, ScalarType dtype) const {
  throw std::runtime_error(std::string(device_.is_cuda() ? "CUDA" : "CPU") +
                           " out of memory. torchpq::" + op_ + " tried to allocate " +
                           dtype_name(dtype) + " " + shape_text(shape));
}

// Straight from torch's allocator: a tensor around it would cost a short search microseconds.
GpuMemory Call::gpu_memory(int64_t bytes) const {
  void* memory = nullptr;
  if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory) != AOTI_TORCH_SUCCESS) {
    out_of_memory({bytes}, ScalarType::Byte);
  }
  return GpuMemory(memory);
}

void ReleaseGpuMemory::operator()(void* memory) const {
  aoti_torch_cuda_caching_allocator_raw_delete(memory);
}

void* Call::scratch(int64_t bytes) {
  if (!device_.is_cuda()) {
    return held_.emplace_back(empty({bytes}, ScalarType::Byte)).mutable_data_ptr();
  }
  const torch::stable::accelerator::DeviceGuard guard(device_.index());
  return gpu_scratch_.emplace_back(gpu_memory(bytes)).get();
}

const void* Call::dense(const char* name, const Tensor& tensor, ScalarType dtype) {
  if (const torch::stable::Device device = tensor.device(); !(device == device_)) {
    check(false, name, " must be on ", device_name(device_), " like ", first_name_, ", got ",
          device_name(device), "; move it with .to()");
  }
  if (tensor.scalar_type() == dtype && tensor.is_contiguous()) return tensor.const_data_ptr();
  Tensor& copy = held_.emplace_back(empty(shape_of(tensor), dtype));
  torch::stable::copy_(copy, tensor);
  return copy.const_data_ptr();
}

void* Call::in_place(const char* name, const Tensor& tensor) {
  check(tensor.is_contiguous(), name, " must be contiguous, got ", Described{tensor});
  dense(name, tensor, tensor.scalar_type());  // checks the device
  return tensor.mutable_data_ptr();
}

}  // namespace torchpq::ops
