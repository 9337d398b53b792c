// The scratch memory of a scan: many arrays in one allocation.
#pragma once

#include <vector>

#include "kernels/cuda/launch.cuh"

namespace torchpq::cuda {

class Arena {
 public:
  // Calls lay_out(arena) once to measure, and once more to place.
  template <class LayOut>
  static void allocate(CudaContext& context, const LayOut& lay_out) {
    Arena measuring(nullptr);
    lay_out(measuring);
    Arena placing(context.scratch<char>(measuring.used_));
    lay_out(placing);
  }

  char* next() const { return base_ ? base_ + used_ : nullptr; }

  template <class T>
  void take(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(next());
    used_ += round_up<int64_t>(count * sizeof(T), 128);
  }

 private:
  explicit Arena(char* base) : base_(base) {}

  char* base_;
  int64_t used_ = 0;
};

// For plans.h alone, as it waits for the GPU.
inline std::vector<unsigned> fetched(CudaContext& context, const unsigned* from, int64_t count) {
  std::vector<unsigned> values(count);
  check(cudaMemcpyAsync(values.data(), from, count * sizeof(unsigned), cudaMemcpyDeviceToHost,
                        context.stream()));
  check(cudaStreamSynchronize(context.stream()));
  return values;
}

}  // namespace torchpq::cuda
