#include "kernels/pack_codes.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor pack_codes(const Tensor& indices, int64_t bits) {
  Call call("pack_codes", "indices", indices);
  call.check(indices.dim() >= 1 && indices.size(-1) >= 1,
             "indices must have shape [..., M] with M >= 1, got ", Described{indices});
  const CodeFormat format = code_format(call, indices.size(-1), bits);
  Tensor codes = call.empty(with_last(indices, {format.bytes()}), ScalarType::Byte);
  const PackCodes args{call.int64("indices", indices), row_count(indices), format,
                       output_data<uint8_t>(codes)};
  if (args.rows > 0) run<Backend>(call, torchpq::pack_codes, args);
  return codes;
}

TORCHPQ_REGISTER(pack_codes, "(Tensor indices, int bits) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
