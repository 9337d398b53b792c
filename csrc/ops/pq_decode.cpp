#include "kernels/pq_decode.h"

#include "ops/backends.h"
#include "ops/pq_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor pq_decode(const Tensor& codes, const Tensor& codebook) {
  Call call("pq_decode", "codes", codes);
  const CodeFormat format = codebook_format(call, codebook);
  const uint8_t* packed = codes_in(call, codes, format);
  const auto* codewords = static_cast<const uint8_t*>(call.floats("codebook", codebook).data);
  const int64_t dsub = codebook.size(2);
  Tensor decoded = call.empty(with_last(codes, {format.m * dsub}), codebook.scalar_type());
  const PqDecode args{packed,
                      row_count(codes),
                      format,
                      codewords,
                      dsub * static_cast<int64_t>(codebook.element_size()),
                      output_data<uint8_t>(decoded)};
  if (args.rows > 0) run<Backend>(call, torchpq::pq_decode, args);
  return decoded;
}

TORCHPQ_REGISTER(pq_decode, "(Tensor codes, Tensor codebook) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
