#include "kernels/adc_scan.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

// The size of leading dimension `back`, counted from the last of them; 1 where there is none.
int64_t leading_size(const Tensor& tensor, int64_t own_dims, int back) {
  const int64_t dim = tensor.dim() - own_dims - 1 - back;
  return dim >= 0 ? tensor.size(dim) : 1;
}

BatchMap batch_map(const Tensor& tensor, int64_t own_dims, const Shape& broadcast) {
  BatchMap map;
  int64_t stride = 1;
  for (auto size = broadcast.rbegin(); size != broadcast.rend(); ++size, ++map.dims) {
    const int64_t own = leading_size(tensor, own_dims, map.dims);
    map.sizes[map.dims] = *size;
    map.strides[map.dims] = own == 1 ? 0 : stride;
    stride *= own;
  }
  return map;
}

template <class Backend>
Tensor adc_scan(const Tensor& table, const Tensor& codes) {
  Call call("adc_scan", "table", table);
  call.check_dims("table", table, 3, "[..., Q, M, K]");
  call.check_dims("codes", codes, 2, "[..., N, B]");
  const int64_t dims = std::max(table.dim() - 3, codes.dim() - 2);
  call.check(dims <= BatchMap::kMaxDims, "table and codes must have at most ", BatchMap::kMaxDims,
             " leading dimensions, got ", dims);

  Shape shape(dims);
  int64_t batches = 1;
  for (int back = 0; back < dims; ++back) {
    const int64_t of_table = leading_size(table, 3, back);
    const int64_t of_codes = leading_size(codes, 2, back);
    call.check(of_table == of_codes || of_table == 1 || of_codes == 1,
               "the leading dimensions of table [..., Q, M, K] and codes [..., N, B] must "
               "broadcast, got ",
               Described{table}, " and ", Described{codes});
    batches *= shape[dims - 1 - back] = of_table == 1 ? of_codes : of_table;
  }

  const CodeFormat format = code_format(call, "table", table, table.dim() - 2);
  AdcScan args{call.floats("table", table),
               codes_in(call, codes, format),
               batches,
               batch_map(table, 3, shape),
               batch_map(codes, 2, shape),
               table.size(-3),
               codes.size(-2),
               format,
               nullptr};
  shape.insert(shape.end(), {args.queries, args.rows});
  Tensor scores = call.empty(shape, ScalarType::Float);
  args.scores = output_data<float>(scores);
  if (scores.numel() > 0) run<Backend>(call, torchpq::adc_scan, args);
  return scores;
}

TORCHPQ_REGISTER(adc_scan, "(Tensor table, Tensor codes) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
