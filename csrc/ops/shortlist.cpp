#include "kernels/shortlist.h"

#include "kernels/gradients.h"
#include "kernels/search.h"
#include "ops/operands.h"
#include "ops/shapes.h"

namespace torchpq::ops {
namespace {

template <class Backend>
Tensor _hash_inputs(const Tensor& x, const Tensor& projection, const Tensor& offset) {
  Call call("_hash_inputs", "x", x);
  call.check(projection.dim() == 2 && projection.numel() > 0,
             "projection must have shape [W, D] with W, D >= 1, got ", Described{projection});
  const int64_t bits = projection.size(0);
  call.check_width("x", x, projection.size(1), "that of projection");
  Tensor codes = call.empty(with_last(x, {ceil_div<int64_t>(bits, 8)}), ScalarType::Byte);
  const HashInputs args{operand<Backend>(call, "x", x),
                        row_count(x),
                        x.size(-1),
                        call.float32("projection", projection),
                        call.float32("offset", shaped(call, "offset", offset, "[W]", {bits})),
                        bits,
                        output_data<uint8_t>(codes)};
  if (args.rows > 0) run<Backend>(call, hash_inputs, args);
  return codes;
}

TORCHPQ_REGISTER(_hash_inputs, "(Tensor x, Tensor projection, Tensor offset) -> Tensor")

// A linear layer's logits for the k rows whose codes are nearest to `hashed`, and -inf for the
// rest.
template <class Backend>
Tensor _shortlist_logits(const Tensor& x, const Tensor& hashed, const Tensor& codes,
                         const Tensor& weight, const std::optional<Tensor>& bias, int64_t k) {
  Call call("_shortlist_logits", "x", x);
  RowProducts products = linear_layer(call, x, weight, bias);
  const int64_t rows = products.rows;
  call.check(
      codes.dim() == 2 && codes.size(0) == rows && codes.size(1) >= 1 && rows <= kMaxSearchRows,
      "codes must have shape [N, B] with the N of weight and B >= 1, got ", Described{codes});
  call.check(k >= 0, "k must be at least 0, got ", k);
  const Bits bits{call.bytes("codes", codes), codes.size(1)};
  const uint8_t* queries =
      call.bytes("hashed", shaped(call, "hashed", hashed, "[..., B]", with_last(x, {bits.bytes})));
  const Tensor logits = output_like<Backend>(call, x, with_last(x, {rows}));
  if (logits.numel() == 0) return in_dtype_of(call, x, logits);

  products.k = std::min(k, rows);
  const int64_t found = products.count * products.k;
  if (found > 0) {
    auto* picks = call.scratch<int64_t>(found);
    products.picks = picks;
    products.products = call.scratch<float>(found);  // the distances, until then
    const TopK top{products.k, products.products, picks, nullptr, false};
    run<Backend>(call, search, Search{queries, products.count, Metric::kHamming, {rows}, top},
                 bits);
    run<Backend>(call, row_products, products);
  }
  run<Backend>(call, spread_products,
               SpreadProducts{products.products, products.picks, products.count, products.k, rows,
                              logits.mutable_data_ptr(), call.floats("x", logits).dtype});
  return in_dtype_of(call, x, logits);
}

TORCHPQ_REGISTER(_shortlist_logits,
                 "(Tensor x, Tensor hashed, Tensor codes, Tensor weight, Tensor? bias, int k) -> "
                 "Tensor")

}  // namespace
}  // namespace torchpq::ops
