// Host-side plumbing: device limits, checked launches and dispatch on dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <set>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq::cuda {

constexpr int kWarp = 32, kWarpgroup = 4 * kWarp;
constexpr unsigned kAllLanes = 0xffffffff;

constexpr int kStaticSharedBytes = 3 << 10;  // the most beside dynamic shared memory

// For the errors that come of a build that does not suit the machine, where torch's own may.
inline std::string remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". torchpq was built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
             std::to_string(CUDART_VERSION % 1000 / 10) +
             ": update the driver, or rebuild with an nvcc no newer than the CUDA version that "
             "nvidia-smi shows";
    case cudaErrorNoKernelImageForDevice:
      return ". torchpq needs compute capability 8.0 or newer; on an older GPU, use the CPU. "
             "Otherwise rebuild with this GPU in TORCH_CUDA_ARCH_LIST";
    default:
      return "";
  }
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("torchpq: CUDA error: ") + cudaGetErrorString(status) +
                           remedy(status));
}

struct Device {
  int processors;
  int block_shared_bytes;  // the most that one block may ask for, less room for static arrays
  int generation;          // the major number of the compute capability

  static Device current() {
    int index = 0;
    Device device{};
    check(cudaGetDevice(&index));
    check(cudaDeviceGetAttribute(&device.processors, cudaDevAttrMultiProcessorCount, index));
    check(cudaDeviceGetAttribute(&device.block_shared_bytes,
                                 cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
    check(cudaDeviceGetAttribute(&device.generation, cudaDevAttrComputeCapabilityMajor, index));
    device.block_shared_bytes -= kStaticSharedBytes;
    return device;
  }
};

// `blocks` is capped at the largest grid, so a kernel that may need more strides by gridDim.x.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
};

inline Grid thread_each(int64_t count) {
  constexpr int kThreads = 256;
  return {ceil_div<int64_t>(count, kThreads), kThreads};
}

// Once for each device, as it would delay every short search. Always the same value, or threads
// that launch one kernel would undo each other's setting.
inline void allow_all_shared_memory(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  int index = 0;
  check(cudaGetDevice(&index));
  if (allowed.contains({kernel, index})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Device::current().block_shared_bytes));
  allowed.emplace(kernel, index);
}

template <class... Params>
void launch(CudaContext& context, void (*kernel)(Params...), Grid grid,
            std::type_identity_t<Params>... args) {
  constexpr int kSharedWithoutOptIn = (48 << 10) - kStaticSharedBytes;
  if (grid.shared_bytes > kSharedWithoutOptIn)
    allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(grid.blocks, INT32_MAX));
  kernel<<<blocks, grid.threads, grid.shared_bytes, context.stream()>>>(args...);
  check(cudaGetLastError());
}

inline void zero(CudaContext& context, void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, context.stream()));
}

// Calls body(pointer) with the operand's element type. float64 is for the caller to handle.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void with_elements(Floats floats, const Body& body) {
  switch (floats.dtype) {
    case Dtype::kFloat16:
      return body(static_cast<const __half*>(floats.data));
    case Dtype::kBfloat16:
      return body(static_cast<const __nv_bfloat16*>(floats.data));
    default:
      return body(static_cast<const float*>(floats.data));
  }
}

inline bool aligned(const void* data, size_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// The smallest power of two from `value` on, kept within [low, high].
inline int power_of_two(int64_t value, int low, int high) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(value, low, high)));
}

// For sizes that kernels index with 32 bits: the width of a row, not the number of rows.
inline int narrow_size(int64_t size, const char* name) {
  if (size < (1 << 30)) return static_cast<int>(size);
  throw std::runtime_error(std::string("torchpq: on CUDA ") + name + " must be below 2**30, got " +
                           std::to_string(size));
}

}  // namespace torchpq::cuda
