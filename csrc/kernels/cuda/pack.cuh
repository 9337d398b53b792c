// Packs indices into codes, for pack_codes and for pq_encode.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// A thread a byte, which gathers the indices that overlap it.
template <class Index>
__global__ void pack_kernel(const Index* indices, int64_t rows, CodeFormat format, uint8_t* codes) {
  const int64_t bytes = format.bytes();
  const Index largest = (1 << format.bits) - 1;
  for (int64_t i = grid_thread(); i < rows * bytes; i += grid_threads()) {
    const int64_t row = i / bytes, first_bit = 8 * (i - row * bytes);
    uint32_t byte = 0;
    for (int64_t sub = first_bit / format.bits; sub < format.m && sub * format.bits < first_bit + 8;
         ++sub) {
      const auto index =
          static_cast<uint32_t>(max(Index{0}, min(indices[row * format.m + sub], largest)));
      const auto offset = static_cast<int>(sub * format.bits - first_bit);
      byte |= offset >= 0 ? index << offset : index >> -offset;
    }
    codes[i] = static_cast<uint8_t>(byte);
  }
}

template <class Index>
void pack(CudaContext& context, const Index* indices, int64_t rows, CodeFormat format,
          uint8_t* codes) {
  launch(context, pack_kernel<Index>, thread_each(rows * format.bytes()), indices, rows, format,
         codes);
}

}  // namespace torchpq::cuda
