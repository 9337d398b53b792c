#include "kernels/gradients.h"

#include "ops/backends.h"
#include "ops/code_arguments.h"
#include "ops/operands.h"
#include "ops/shapes.h"

namespace torchpq::ops {
namespace {

using Maybe = std::optional<Tensor>;

template <class Backend>
Tensor _take_rows(const Tensor& ids, const Tensor& table) {
  Call call("_take_rows", "ids", ids);
  call.check(table.dim() == 2 && table.size(1) >= 1,
             "table must have shape [N, B] with B >= 1, got ", Described{table});
  Shape shape = shape_of(ids);
  shape.push_back(table.size(1));
  Tensor taken = call.empty(shape, ScalarType::Byte);
  const TakeRows args{call.int64("ids", ids), ids.numel(),   call.bytes("table", table),
                      table.size(0),          table.size(1), output_data<uint8_t>(taken)};
  if (args.count > 0) run<Backend>(call, take_rows, args);
  return taken;
}

TORCHPQ_REGISTER(_take_rows, "(Tensor ids, Tensor table) -> Tensor")

// The k of `tensor` [..., k], which must have the leading dimensions of `first`.
int64_t count_each(const Call& call, const char* name, const Tensor& tensor, const Tensor& first) {
  call.check_dims(name, tensor, 1, "[..., k]");
  return shaped(call, name, tensor, "[..., k]", with_last(first, {tensor.size(-1)})).size(-1);
}

template <class Backend>
Tensor _row_products(const Tensor& x, const Tensor& rows, const Tensor& weight, const Maybe& bias) {
  Call call("_row_products", "x", x);
  RowProducts args = linear_layer(call, x, weight, bias);
  args.k = count_each(call, "rows", rows, x);
  args.picks = call.int64("rows", rows);
  Tensor products = call.empty(shape_of(rows), ScalarType::Float);
  args.products = output_data<float>(products);
  if (products.numel() > 0) run<Backend>(call, row_products, args);
  return products;
}

TORCHPQ_REGISTER(_row_products, "(Tensor x, Tensor rows, Tensor weight, Tensor? bias) -> Tensor")

// All but what the rows hold.
Winners winners_of(Call& call, const Tensor& queries, const Maybe& upstream, const Tensor& rows,
                   const Maybe& centroids, const Maybe& lists, const Text& metric) {
  call.check(queries.dim() >= 1 && queries.size(-1) >= 1,
             "queries must have shape [..., D] with D >= 1, got ", Described{queries});
  call.check_dims("rows", rows, 2, "[..., k, _]");
  Winners winners{};
  winners.queries = call.floats("queries", queries);
  winners.count = row_count(queries);
  winners.dim = queries.size(-1);
  winners.k = rows.size(-2);
  winners.metric = metric.value == "cosine" ? Metric::kCosine : call.metric(metric);
  shaped(call, "rows", rows, "[..., k, _] like queries",
         with_last(queries, {winners.k, rows.size(-1)}));
  const Shape each = with_last(rows, {});
  if (upstream) {
    winners.upstream =
        call.float32("upstream", shaped(call, "upstream", *upstream, "[..., k]", each));
  }
  if (lists) winners.lists = call.int64("lists", shaped(call, "lists", *lists, "[..., k]", each));
  if (centroids) {
    call.check(centroids->dim() == 2 && centroids->size(0) >= 1,
               "centroids must have shape [L, D] with L >= 1, got ", Described{*centroids});
    call.check_width("centroids", *centroids, winners.dim, "that of queries");
    winners.centroids = call.float32("centroids", *centroids);
    winners.list_count = centroids->size(0);
  }
  return winners;
}

void take_codes(Call& call, Winners& winners, Winners::Kind kind, const Tensor& rows,
                CodeFormat format) {
  call.check_width("rows", rows, format.bytes(), "the bytes of a row's codes");
  winners.kind = kind;
  winners.format = format;
  winners.rows.data = call.bytes("rows", rows);
}

void take_product_codes(Call& call, Winners& winners, const Tensor& queries, const Tensor& rows,
                        const Tensor& codebook) {
  take_codes(call, winners, Winners::Kind::kProductCodes, rows, codebook_format(call, codebook));
  winners.codebook = codebook_for(call, codebook, "queries", queries);
}

// `rows` are product codes if there is a codebook, or else scalar codes of `bits` bits, or floats.
template <class Backend>
Tensor _query_gradients(const Tensor& queries, const Maybe& upstream, const Tensor& rows,
                        const Maybe& codebook, const Maybe& centroids, const Maybe& lists,
                        const Text& metric, const Maybe& scales, int64_t bits) {
  Call call("_query_gradients", "queries", queries);
  Winners winners = winners_of(call, queries, upstream, rows, centroids, lists, metric);
  if (codebook) {
    take_product_codes(call, winners, queries, rows, *codebook);
  } else if (rows.scalar_type() == ScalarType::Byte) {
    take_codes(call, winners, Winners::Kind::kScalarCodes, rows,
               scalar_format(call, winners.dim, bits));
  } else {
    call.check_width("rows", rows, winners.dim, "that of queries");
    winners.kind = Winners::Kind::kFloats;
    winners.rows = call.floats("rows", rows);
  }
  if (scales) {
    call.check(!codebook, "scales must be None with a codebook");
    winners.scales =
        call.float32("scales", shaped(call, "scales", *scales, "[..., k]", with_last(rows, {})));
  }
  Tensor gradients = call.empty(shape_of(queries), ScalarType::Float);
  if (winners.count > 0) {
    run<Backend>(call, query_gradients, QueryGradients{winners, output_data<float>(gradients)});
  }
  return gradients;
}

TORCHPQ_REGISTER(_query_gradients,
                 "(Tensor queries, Tensor? upstream, Tensor rows, Tensor? codebook, Tensor? "
                 "centroids, Tensor? lists, str metric, Tensor? scales, int bits) -> Tensor")

template <class Backend>
Tensor _codebook_gradients(const Tensor& queries, const Maybe& upstream, const Tensor& rows,
                           const Tensor& codebook, const Maybe& centroids, const Maybe& lists,
                           const Text& metric) {
  Call call("_codebook_gradients", "queries", queries);
  call.check_dims("queries", queries, 2, "[N, D]");
  Winners winners = winners_of(call, queries, upstream, rows, centroids, lists, metric);
  take_product_codes(call, winners, queries, rows, codebook);
  Tensor gradients = call.empty(shape_of(codebook), ScalarType::Float);
  run<Backend>(call, codebook_gradients, CodebookGradients{winners, output_data<float>(gradients)});
  return gradients;
}

TORCHPQ_REGISTER(_codebook_gradients,
                 "(Tensor queries, Tensor? upstream, Tensor rows, Tensor codebook, Tensor? "
                 "centroids, Tensor? lists, str metric) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
