#include "kernels/hamming_topk.h"

#include "ops/backends.h"
#include "ops/search_results.h"

namespace torchpq::ops {
namespace {

const uint8_t* binary_codes(Call& call, const char* name, const Tensor& codes) {
  call.check(codes.scalar_type() != ScalarType::Char, name, " must be uint8, got ",
             Described{codes}, "; convert sentence-transformers' signed \"binary\" codes with (",
             name, ".short() + 128).byte()");
  return call.bytes(name, codes);
}

template <class Backend>
ScoresAndRows hamming_topk(const Tensor& queries, const Tensor& codes, int64_t k, bool sorted,
                           const std::optional<Tensor>& mask) {
  Call call("hamming_topk", "queries", queries);
  // Distances are int32, and its largest value marks an empty slot.
  call.check(codes.dim() == 2 && codes.size(1) >= 1 && codes.size(1) <= INT32_MAX / 8,
             "codes must have shape [N, B] with 1 <= B < 2**28, got ", Described{codes});
  call.check_width("queries", queries, codes.size(1), "that of codes");
  const auto results = search_results<int32_t>(call, queries, codes.size(0), k, mask);
  const HammingTopk args{binary_codes(call, "queries", queries), binary_codes(call, "codes", codes),
                         codes.size(1), sorted, results.top};
  if (!results.empty()) run<Backend>(call, torchpq::hamming_topk, args);
  return results.tensors;
}

TORCHPQ_REGISTER(hamming_topk,
                 "(Tensor queries, Tensor codes, SymInt k, bool sorted=True, Tensor? mask=None) -> "
                 "(Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
