#include "kernels/cuda/row_reduction.cuh"
#include "kernels/rowwise.h"

namespace torchpq {
namespace cuda {
namespace {

template <class Value>
__device__ bool beats(Value value, Value best) {
  return !(value <= best) && !isnan(best);
}

// The larger, or NaN if either is.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline double max_or_nan(double a, double b) { return beats(b, a) ? b : a; }

// Where nothing beats -inf the index stays 0, which is the answer for a row of -inf.
template <class T>
struct Largest {
  using Value = Widened<T>;
  using Output = int64_t*;

  // Keeps the best Vector whole, and looks for the place within it only once.
  struct Span {
    Value best = -INFINITY;
    int index = 0;
    Vector<T> holder{};

    __device__ void add(T element, int place) {
      if (beats<Value>(element, best)) best = element, index = place, holder.values[0] = element;
    }

    __device__ void add(const Vector<T>& vector, int place) {
      Value top = vector.values[0];
      for (int i = 1; i < Vector<T>::kSize; ++i)
        top = max_or_nan(top, static_cast<Value>(vector.values[i]));
      if (beats(top, best)) best = top, index = place, holder = vector;
    }

    __device__ Largest at(int64_t begin) const {
      int offset = 0;
      for (int i = Vector<T>::kSize - 1; i >= 0; --i) {
        if (!beats<Value>(best, holder.values[i])) offset = i;
      }
      return {best == -INFINITY ? 0 : begin + index + offset, best};
    }
  };

  int64_t index = 0;
  Value best = -INFINITY;

  __device__ void merge(const Largest& other) {
    if (beats(other.best, best) || (other.index < index && !beats(best, other.best))) *this = other;
  }

  __device__ void write(int64_t* indices, int64_t row) const { indices[row] = index; }
};

}  // namespace
}  // namespace cuda

void argmax(CudaContext& context, const Argmax& args) {
  cuda::with_any_elements(args.x, [&]<class T>(const T* x) {
    cuda::reduce_rows<cuda::Largest<T>>(context, x, args.rows, args.width, args.indices);
  });
}

}  // namespace torchpq
