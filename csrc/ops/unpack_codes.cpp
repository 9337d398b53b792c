#include "kernels/unpack_codes.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor unpack_codes(const Tensor& codes, int64_t m, int64_t bits) {
  Call call("unpack_codes", "codes", codes);
  const CodeFormat format = code_format(call, m, bits);
  const uint8_t* packed = codes_in(call, codes, format);
  Tensor indices = call.empty(with_last(codes, {m}), ScalarType::Long);
  const UnpackCodes args{packed, row_count(codes), format, output_data<int64_t>(indices)};
  if (args.rows > 0) run<Backend>(call, torchpq::unpack_codes, args);
  return indices;
}

TORCHPQ_REGISTER(unpack_codes, "(Tensor codes, SymInt m, int bits) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
