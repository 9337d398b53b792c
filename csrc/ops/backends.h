// torch's threads, streams and allocator, as the contexts that kernels take.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "kernels/context.h"
#include "ops/call.h"

namespace torchpq::ops {

class Cpu final : public CpuContext {
 public:
  using KernelContext = CpuContext;

  explicit Cpu(Call& call) : call_(call) {}
  int threads() const override;
  void parallel_for(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& body) const override;

 private:
  void* allocate(int64_t bytes) override { return call_.scratch(bytes); }

  Call& call_;
};

class Cuda final : public CudaContext {
 public:
  using KernelContext = CudaContext;

  explicit Cuda(Call& call);
  CUstream_st* stream() const override { return stream_; }

 private:
  void* allocate(int64_t bytes) override {
    return scratch_.emplace_back(call_.gpu_memory(bytes)).get();
  }

  Call& call_;
  torch::stable::accelerator::DeviceGuard guard_;
  CUstream_st* stream_;
  std::vector<GpuMemory> scratch_;  // freed with the kernel, so that the op's next one reuses it
};

// Runs the overload of a kernel that takes `Backend`'s context.
template <class Backend, class... Args>
void run(Call& call,
         std::type_identity_t<void (*)(typename Backend::KernelContext&, const Args&...)> kernel,
         const Args&... args) {
  try {
    Backend backend(call);
    kernel(backend, args...);
  } catch (const std::bad_alloc&) {
    call.check(false, "CPU out of memory");
  }
}

[[noreturn]] void refuse_cuda(StableIValue* stack, uint64_t arguments, uint64_t results);

}  // namespace torchpq::ops

#ifdef TORCHPQ_CUDA_ARCHITECTURES
#define TORCHPQ_CUDA_KERNEL(op) TORCH_BOX(&op<Cuda>)
#else
#define TORCHPQ_CUDA_KERNEL(op) &refuse_cuda
#endif

// Declares torch.ops.torchpq.<op> and registers op<Cpu> and op<Cuda> for it.
#define TORCHPQ_REGISTER(op, signature)                                            \
  STABLE_TORCH_LIBRARY_FRAGMENT(torchpq, m) { m.def(#op signature); }              \
  STABLE_TORCH_LIBRARY_IMPL(torchpq, CPU, m) { m.impl(#op, TORCH_BOX(&op<Cpu>)); } \
  STABLE_TORCH_LIBRARY_IMPL(torchpq, CUDA, m) { m.impl(#op, TORCHPQ_CUDA_KERNEL(op)); }
