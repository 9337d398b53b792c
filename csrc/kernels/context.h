// What a kernel borrows from torch for the length of one call.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/plans.h"

struct CUstream_st;

namespace torchpq {

class Context {
 public:
  virtual ~Context() = default;

  // Uninitialised memory on the op's device, 64-byte aligned, held until the op returns. Only the
  // calling thread may ask for it.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

class CpuContext : public Context {
 public:
  virtual int threads() const = 0;

  // Splits [0, count) into at most one range per thread, of `grain` items or more, and calls
  // body(begin, end) on each. The first exception is rethrown in the caller.
  virtual void parallel_for(int64_t count, int64_t grain,
                            const std::function<void(int64_t, int64_t)>& body) const = 0;
};

// The op's device is current.
class CudaContext : public Context {
 public:
  virtual CUstream_st* stream() const = 0;
};

}  // namespace torchpq
