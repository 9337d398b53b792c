#include "kernels/codec.h"
#include "kernels/cuda/codes.cuh"

namespace torchpq {
namespace cuda {
namespace {

// A block scans one query's table over `block_rows` rows, from shared memory if that repays the
// copy.
template <class T, bool kShared>
__global__ void __launch_bounds__(1024)
    adc_scan_kernel(const __grid_constant__ AdcScan args, const T* tables, Codes codes,
                    int64_t block_rows) {
  const int64_t entries = args.format.m << args.format.bits,
                parts = ceil_div(args.rows, block_rows);
  codes.open();
  for (int64_t item = blockIdx.x; item < args.batches * parts * args.queries; item += gridDim.x) {
    const int64_t query = item % args.queries, part = item / args.queries % parts,
                  batch = item / args.queries / parts;
    const T* table = tables + (args.table_of[batch] * args.queries + query) * entries;
    if constexpr (kShared) {
      __syncthreads();
#pragma unroll 4
      for (int i = threadIdx.x; i < entries; i += blockDim.x) dynamic_shared<float>()[i] = table[i];
      __syncthreads();
    }
    const int64_t first_code = args.codes_of[batch] * args.rows,
                  end = min((part + 1) * block_rows, args.rows);
    float* scores = args.scores + (batch * args.queries + query) * args.rows;
    for (int64_t row = part * block_rows + threadIdx.x; row < end; row += blockDim.x) {
      if constexpr (kShared) {
        scores[row] = codes.sum_of_entries(
            first_code + row, [](int entry) { return dynamic_shared<float>()[entry]; });
      } else {
        scores[row] = codes.sum_of_entries<int64_t>(
            first_code + row, [&](int64_t entry) { return static_cast<float>(table[entry]); });
      }
    }
  }
}

template <class T>
void scan(CudaContext& context, const AdcScan& args, const T* tables) {
  const Device device = Device::current();
  const int64_t ksub = int64_t{1} << args.format.bits,
                table_bytes = args.format.m * ksub * sizeof(float);
  const bool shared = table_bytes <= device.block_shared_bytes && args.rows >= ksub / 4;
  const int threads = power_of_two(args.rows, 128, table_bytes > (64 << 10) ? 1024 : 512);
  const int64_t tables_count = args.batches * args.queries;
  const int64_t parts =
      std::min(ceil_div<int64_t>(16 * device.processors, tables_count),
               ceil_div(args.rows, std::max<int64_t>(shared ? 8 * ksub : 0, threads)));
  const int64_t block_rows = round_up<int64_t>(ceil_div(args.rows, parts), threads);
  const Codes codes(args.codes, (args.codes_of[args.batches - 1] + 1) * args.rows, args.format);
  launch(context, shared ? adc_scan_kernel<T, true> : adc_scan_kernel<T, false>,
         {tables_count * ceil_div(args.rows, block_rows), threads, shared ? table_bytes : 0}, args,
         tables, codes, block_rows);
}

}  // namespace
}  // namespace cuda

void adc_scan(CudaContext& context, const AdcScan& args) {
  cuda::with_elements(args.table, [&](const auto* tables) { cuda::scan(context, args, tables); });
}

}  // namespace torchpq
