#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// Indices as they are written: bytes for 8-bit codes, else int32.
struct Labels {
  void* data;  // (rows, m)
  bool bytes;

  __device__ void set(int64_t place, uint32_t label) const {
    if (bytes)
      static_cast<uint8_t*>(data)[place] = static_cast<uint8_t>(label);
    else
      static_cast<uint32_t*>(data)[place] = label;
  }
};

}  // namespace torchpq::cuda
