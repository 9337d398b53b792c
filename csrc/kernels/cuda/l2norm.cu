#include "kernels/cuda/row_reduction.cuh"
#include "kernels/rowwise.h"

namespace torchpq {
namespace cuda {
namespace {

// The sum of squares at three scales at once, one of which neither overflows nor underflows. That
// costs less than memory does, and needs no second pass.
template <class T>
struct SumOfSquares {
  using Sum = Widened<T>;
  using Span = SumOfSquares;
  struct Output {
    Sum* norms;
    bool squared;
  };

  static constexpr bool kWide = std::is_same_v<T, double>,
                        kAlwaysInRange = std::is_same_v<T, __half>;
  static constexpr Sum kUp = kWide ? 0x1p600 : 0x1p90, kDown = 1 / kUp;
  static constexpr Sum kSmall = kWide ? 0x1p-800 : 0x1p-70;

  Sum plain = 0, raised = 0, lowered = 0;

  __device__ void add(T element, int) {
    const auto value = static_cast<Sum>(element);
    plain = fma(value, value, plain);
    if constexpr (!kAlwaysInRange) {
      raised = fma(value * kUp, value * kUp, raised);
      lowered = fma(value * kDown, value * kDown, lowered);
    }
  }

  __device__ void add(const Vector<T>& vector, int) {
    for (const T element : vector.values) add(element, 0);
  }

  __device__ SumOfSquares at(int64_t) const { return *this; }

  __device__ void merge(const SumOfSquares& other) {
    plain += other.plain;
    if constexpr (!kAlwaysInRange) raised += other.raised, lowered += other.lowered;
  }

  __device__ void write(Output output, int64_t row) const {
    const bool small = !kAlwaysInRange && plain < kSmall, large = !kAlwaysInRange && isinf(plain);
    const Sum sum = small   ? raised
                    : large ? lowered
                            : plain,
              unit = small   ? kDown
                     : large ? kUp
                             : 1;
    output.norms[row] = (output.squared ? sum * unit : sqrt(sum)) * unit;
  }
};

}  // namespace
}  // namespace cuda

void l2norm(CudaContext& context, const L2norm& args) {
  cuda::with_any_elements(args.x, [&]<class T>(const T* x) {
    cuda::reduce_rows<cuda::SumOfSquares<T>>(
        context, x, args.rows, args.width,
        {static_cast<cuda::Widened<T>*>(args.norms), args.squared});
  });
}

}  // namespace torchpq
