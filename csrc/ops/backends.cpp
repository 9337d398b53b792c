#include "ops/backends.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>

// Weak, so that a CUDA build also loads beside a CPU-only torch.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] AOTITorchError aoti_torch_get_current_cuda_stream(
    int32_t device_index, void** stream);
}

// Claims the namespace; each op's file adds its fragment.
STABLE_TORCH_LIBRARY(torchpq, m) { static_cast<void>(m); }

namespace torchpq::ops {

int Cpu::threads() const { return static_cast<int>(torch::stable::get_num_threads()); }

void Cpu::parallel_for(int64_t count, int64_t grain,
                       const std::function<void(int64_t, int64_t)>& body) const {
  // An exception that crosses the stable ABI loses its text, so it is carried around it.
  std::exception_ptr failure;
  std::atomic_flag failed;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

Cuda::Cuda(Call& call) : call_(call), guard_(call.device_index()) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(call.device_index(), &stream));
  stream_ = static_cast<CUstream_st*>(stream);
}

void refuse_cuda(StableIValue* /*stack*/, uint64_t /*arguments*/, uint64_t /*results*/) {
  throw std::runtime_error(
      "torchpq was built without CUDA but was given a CUDA tensor. Put nvcc on PATH (or set "
      "CUDA_HOME) and rebuild: pip install --force-reinstall --no-deps --no-cache-dir "
      "<torchpq's source>");
}

}  // namespace torchpq::ops
