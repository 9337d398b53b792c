#include "kernels/cuda/device.cuh"
#include "kernels/rowwise.h"

namespace torchpq {
namespace cuda {
namespace {

// A thread a byte.
template <class T>
__global__ void lsh_encode_kernel(const T* x, int64_t rows, int64_t width, bool fours,
                                  uint8_t* codes) {
  const int64_t bytes = ceil_div<int64_t>(width, 8);
  for (int64_t i = grid_thread(); i < rows * bytes; i += grid_threads()) {
    const int64_t row = i / bytes, first = 8 * (i - row * bytes);
    const int count = static_cast<int>(min(width - first, int64_t{8}));
    const T* values = x + row * width + first;
    const Four<T> front = load_four(values, 0, count, fours),
                  back = load_four(values, 4, count, fours);
    uint32_t byte = 0;
    for (int j = 0; j < 4; ++j)
      byte |= (front[j] > 0 ? 0x80 >> j : 0) | (back[j] > 0 ? 0x08 >> j : 0);
    codes[i] = static_cast<uint8_t>(byte);
  }
}

}  // namespace
}  // namespace cuda

void lsh_encode(CudaContext& context, const LshEncode& args) {
  cuda::with_elements(args.x, [&]<class T>(const T* x) {
    cuda::launch(context, cuda::lsh_encode_kernel<T>,
                 cuda::thread_each(args.rows * ceil_div<int64_t>(args.width, 8)), x, args.rows,
                 args.width, cuda::in_fours(x, args.width), args.codes);
  });
}

}  // namespace torchpq
