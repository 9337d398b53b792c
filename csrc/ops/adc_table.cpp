#include "kernels/adc_table.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor adc_table(const Tensor& queries, const Tensor& codebook, const Text& metric) {
  Call call("adc_table", "queries", queries);
  codebook_format(call, codebook);
  const Codebook book = codebook_for(call, codebook, "queries", queries);
  Tensor table = call.empty(with_last(queries, {book.m, book.ksub}), ScalarType::Float);
  const AdcTable args{call.float32("queries", queries), row_count(queries), book,
                      call.metric(metric), output_data<float>(table)};
  if (args.count > 0) run<Backend>(call, torchpq::adc_table, args);
  return table;
}

TORCHPQ_REGISTER(adc_table, "(Tensor queries, Tensor codebook, str metric='l2') -> Tensor")

}  // namespace
}  // namespace torchpq::ops
