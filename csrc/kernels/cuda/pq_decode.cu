// A block decodes one slab of columns for many rows. With enough rows the slab's codewords go to
// shared memory, code-major, so that a warp's gathers fall into distinct banks.
#include "kernels/cuda/codes.cuh"
#include "kernels/pq_decode.h"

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
  int64_t block_rows;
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
  const int64_t begin = blockIdx.x / slabs.count * slabs.block_rows,
                end = min(begin + slabs.block_rows, rows);
  for (int64_t first = begin + own_row; first < end; first += kRowsInFlight * stride) {
    uint32_t own_codes[kRowsInFlight];
    codes.column(own_codes, first, stride, end - 1, sub);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t row = first + i * stride;
      const Unit unit = kShared ? slab[own_codes[i] * slabs.width]
                                : __ldg(source + int64_t{own_codes[i]} * slabs.codeword_units);
      if (row < end) __stcs(decoded + row * slabs.row_units + column, unit);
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

  // A slab must span whole sectors of the output, and repay its loading.
  const int64_t fitting_bytes = kSlabBytes / ksub;
  const int blocks = 3 * Device::current().processors;
  const bool shared = fitting_bytes >= 64 &&
                      args.rows * slabs.row_units * kUnit >= int64_t{2} * blocks * kSlabBytes;
  slabs.width = power_of_two(slabs.row_units, 1,
                             shared ? std::min<int>(fitting_bytes / kUnit, kWarp) : kWarp);
  slabs.count = ceil_div(slabs.row_units, slabs.width);
  const int64_t pass_rows = kThreads / slabs.width * kRowsInFlight;
  slabs.block_rows =
      shared ? round_up(ceil_div<int64_t>(args.rows, std::max(blocks / slabs.count, 1)), pass_rows)
             : pass_rows;

  const Grid grid{slabs.count * ceil_div(args.rows, slabs.block_rows), kThreads,
                  shared ? ksub * slabs.width * kUnit : 0};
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
