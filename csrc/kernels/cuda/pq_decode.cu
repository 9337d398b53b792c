// A block decodes one slab of columns for many rows. Where that pays, the slab's codewords go to
// shared memory, code-major, so that a warp's gathers fall into distinct banks.
#include "kernels/codec.h"
#include "kernels/cuda/codes.cuh"

namespace torchpq {
namespace cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRowsInFlight = 8;
constexpr int kSlabBytes = 64 << 10;

// Counted in Units, the widest words that codewords divide into.
struct Slabs {
  int codeword_units;
  int row_units;
  int width;  // a power of two
  int count;
};

template <class Unit, bool kShared>
__global__ void __launch_bounds__(kThreads)
    pq_decode_kernel(Codes codes, int64_t rows, Slabs slabs, const Unit* codebook, Unit* decoded) {
  const int own = threadIdx.x & (slabs.width - 1),
            column = blockIdx.x % slabs.count * slabs.width + own;
  const int sub = column / slabs.codeword_units;
  const int own_row = shift_down(threadIdx.x, slabs.width),
            stride = shift_down(kThreads, slabs.width);
  const Unit* source =
      codebook + ((int64_t{sub} << codes.bits) - sub) * slabs.codeword_units + column;
  Unit* slab = dynamic_shared<Unit>() + own;
  if constexpr (kShared) {
#pragma unroll 4
    for (int code = own_row; code < 1 << codes.bits && column < slabs.row_units; code += stride) {
      slab[code * slabs.width] = source[int64_t{code} * slabs.codeword_units];
    }
    __syncthreads();
  }
  if (column >= slabs.row_units) return;

  codes.open();
  const int64_t pass_rows = kRowsInFlight * stride;
  for (int64_t first = blockIdx.x / slabs.count * pass_rows + own_row; first < rows;
       first += gridDim.x / slabs.count * pass_rows) {
    uint32_t own_codes[kRowsInFlight];
    codes.gather(
        own_codes, [&](int i) { return min(first + i * stride, rows - 1); },
        [&](int) { return sub; });
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t row = first + i * stride;
      const Unit unit = kShared ? slab[own_codes[i] * slabs.width]
                                : __ldg(source + int64_t{own_codes[i]} * slabs.codeword_units);
      if (row < rows) __stcs(decoded + row * slabs.row_units + column, unit);
    }
  }
}

template <class Unit>
void decode(CudaContext& context, const PqDecode& args) {
  constexpr int kUnit = sizeof(Unit);
  const int64_t ksub = int64_t{1} << args.format.bits;
  Slabs slabs{};
  slabs.row_units = narrow_size(args.format.m * args.codeword_bytes / kUnit, "M * dsub");
  slabs.codeword_units = static_cast<int>(args.codeword_bytes / kUnit);

  // The caches serve codewords of a whole sector well, and those of half a sector from L1. A slab
  // in shared memory must span whole sectors of the output, and repay its loading.
  const bool cached_well =
      args.codeword_bytes >= 32 ||
      (args.codeword_bytes >= 16 && ksub * slabs.row_units * kUnit <= 2 * kSlabBytes);
  const int64_t fitting_bytes = kSlabBytes / ksub;
  const int blocks = 2 * Device::current().processors;
  const bool shared = !cached_well && fitting_bytes >= 64 &&
                      args.rows * slabs.row_units * kUnit >= int64_t{2} * blocks * kSlabBytes;
  slabs.width = power_of_two(slabs.row_units, 1,
                             shared ? std::min<int>(fitting_bytes / kUnit, kWarp) : kWarp);
  slabs.count = ceil_div(slabs.row_units, slabs.width);
  const int64_t passes = ceil_div<int64_t>(args.rows, kThreads / slabs.width * kRowsInFlight);
  const int64_t slab_blocks =
      std::clamp<int64_t>((shared ? blocks : INT32_MAX) / slabs.count, 1, passes);

  const Grid grid{slabs.count * slab_blocks, kThreads, shared ? ksub * slabs.width * kUnit : 0};
  launch(context, shared ? pq_decode_kernel<Unit, true> : pq_decode_kernel<Unit, false>, grid,
         Codes(args.codes, args.rows, args.format), args.rows, slabs,
         reinterpret_cast<const Unit*>(args.codebook), reinterpret_cast<Unit*>(args.decoded));
}

}  // namespace
}  // namespace cuda

void pq_decode(CudaContext& context, const PqDecode& args) {
  const auto divides_into = [&](int bytes) {
    return args.codeword_bytes % bytes == 0 && cuda::aligned(args.codebook, bytes);
  };
  if (divides_into(16)) return cuda::decode<uint4>(context, args);
  if (divides_into(8)) return cuda::decode<uint2>(context, args);
  if (divides_into(4)) return cuda::decode<uint32_t>(context, args);
  cuda::decode<uint16_t>(context, args);
}

}  // namespace torchpq
