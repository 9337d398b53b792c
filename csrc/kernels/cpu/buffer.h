// Working memory that any thread may allocate.
#pragma once

#include <memory>
#include <new>

#include "kernels/cpu/pages.h"
#include "kernels/cpu/simd/types.h"

namespace torchpq::TORCHPQ_SET {

constexpr int64_t kCacheLine = 64;

// An uninitialised array that starts on a cache line. A vector may run over its end.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T) + kVectorBytes, kAlignment))) {
    prefer_huge_pages(data(), count);
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
};

inline void prefetch(const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(from) + i);
  }
}

// For a pass through memory: fetches a page ahead, where the processor's own prefetching stops, and
// into L2 only, which leaves L1's few line buffers to the loads.
inline void stream_ahead(const void* from) {
  __builtin_prefetch(static_cast<const char*>(from) + 4096, 0, 2);
}

}  // namespace torchpq::TORCHPQ_SET
