#include "kernels/codec.h"

#include "ops/backends.h"
#include "ops/code_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
void encode(Call& call, const Tensor& x, const Tensor& codebook, CodeFormat format,
            const Tensor& codes) {
  const PqEncode args{call.floats("x", x), row_count(x), codebook_for(call, codebook, "x", x),
                      format, output_data<uint8_t>(codes)};
  if (args.rows > 0) run<Backend>(call, torchpq::pq_encode, args);
}

template <class Backend>
Tensor pq_encode(const Tensor& x, const Tensor& codebook) {
  Call call("pq_encode", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  const CodeFormat format = codebook_format(call, codebook);
  Tensor codes = call.empty(with_last(x, {format.bytes()}), ScalarType::Byte);
  encode<Backend>(call, x, codebook, format, codes);
  return codes;
}

// pq_encode for k-means: any number of codewords, and int32 [..., M] labels.
template <class Backend>
Tensor _assign(const Tensor& x, const Tensor& codebook) {
  Call call("_assign", "x", x);
  call.check_dims("x", x, 1, "[..., D]");
  call.check_dims("codebook", codebook, 3, "[M, K, dsub]");
  call.check(codebook.numel() > 0 && codebook.size(1) <= INT32_MAX,
             "codebook must have no empty dimension and K < 2**31, got ", Described{codebook});
  Tensor labels = call.empty(with_last(x, {codebook.size(0)}), ScalarType::Int);
  encode<Backend>(call, x, codebook, {codebook.size(0), 32}, labels);
  return labels;
}

TORCHPQ_REGISTER(pq_encode, "(Tensor x, Tensor codebook) -> Tensor")
TORCHPQ_REGISTER(_assign, "(Tensor x, Tensor codebook) -> Tensor")

// The nearest centroid of each vector, as by _assign, and what is left of the vector without it.
template <class Backend>
std::tuple<Tensor, Tensor> _residuals(const Tensor& x, const Tensor& centroids) {
  Call call("_residuals", "x", x);
  call.check(centroids.dim() == 2 && centroids.numel() > 0 && centroids.size(0) <= INT32_MAX,
             "centroids must have shape [L, D] with L, D >= 1 and L < 2**31, got ",
             Described{centroids});
  const Codebook book{call.float32("centroids", centroids), 1, centroids.size(0),
                      centroids.size(1)};
  call.check_width("x", x, book.dsub, "that of centroids");
  const float* values = call.float32("x", x);
  const int64_t rows = row_count(x);
  const Tensor lists = call.empty(with_last(x, {}), ScalarType::Int);
  const Tensor left = call.empty(shape_of(x), ScalarType::Float);
  if (rows == 0) return {lists, left};
  run<Backend>(
      call, torchpq::pq_encode,
      PqEncode{{values, Dtype::kFloat32}, rows, book, {1, 32}, output_data<uint8_t>(lists)});
  run<Backend>(call, residuals,
               Residuals{values, book.data, output_data<int32_t>(lists), rows, book.dsub,
                         output_data<float>(left)});
  return {lists, left};
}

TORCHPQ_REGISTER(_residuals, "(Tensor x, Tensor centroids) -> (Tensor, Tensor)")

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

// x [N, M * dsub], labels int32 [N, M], weights [N, M] -> means [M, k, dsub], totals [M, k].
template <class Backend>
std::tuple<Tensor, Tensor> _centroid_means(const Tensor& x, const Tensor& labels, int64_t k,
                                           const std::optional<Tensor>& weights) {
  Call call("_centroid_means", "x", x);
  call.check_dims("x", x, 2, "[N, M * dsub]");
  call.check_dims("labels", labels, 2, "[N, M]");
  const int64_t m = labels.size(1);
  call.check(labels.size(0) == x.size(0) && m >= 1 && x.size(1) >= m && x.size(1) % m == 0,
             "labels [N, M] must match x [N, M * dsub], got ", Described{labels}, " and ",
             Described{x});
  call.check(k >= 1, "k must be at least 1, got ", k);
  if (weights) {
    call.check(shape_of(*weights) == shape_of(labels), "weights must have the shape of labels, ",
               Described{labels}, ", got ", Described{*weights});
  }
  const int64_t dsub = x.size(1) / m;
  const Tensor means = call.empty({m, k, dsub}, ScalarType::Float);
  const Tensor totals = call.empty({m, k}, ScalarType::Float);
  const CentroidMeans args{call.floats("x", x),
                           x.size(0),
                           m,
                           dsub,
                           k,
                           call.int32("labels", labels),
                           weights ? call.float32("weights", *weights) : nullptr,
                           output_data<float>(means),
                           output_data<float>(totals)};
  run<Backend>(call, torchpq::centroid_means, args);
  return {means, totals};
}

TORCHPQ_REGISTER(_centroid_means,
                 "(Tensor x, Tensor labels, SymInt k, Tensor? weights=None) -> (Tensor, Tensor)")

template <class Backend>
std::tuple<Tensor, Tensor> sq_encode(const Tensor& x, int64_t bits) {
  Call call("sq_encode", "x", x);
  call.check(x.dim() >= 1 && x.size(-1) >= 1, "x must have shape [..., D] with D >= 1, got ",
             Described{x});
  const CodeFormat format = scalar_format(call, x.size(-1), bits);
  const Tensor codes = call.empty(with_last(x, {format.bytes()}), ScalarType::Byte);
  const Tensor scales = call.empty(with_last(x, {}), ScalarType::Float);
  const SqEncode args{call.floats("x", x), row_count(x), format, output_data<uint8_t>(codes),
                      output_data<float>(scales)};
  if (args.rows > 0) run<Backend>(call, torchpq::sq_encode, args);
  return {codes, scales};
}

template <class Backend>
Tensor sq_decode(const Tensor& codes, const Tensor& scales, int64_t dim, int64_t bits) {
  Call call("sq_decode", "codes", codes);
  const ScalarCodes stored = scalar_codes(call, codes, scales, scalar_format(call, dim, bits));
  Tensor decoded = call.empty(with_last(codes, {dim}), ScalarType::Float);
  const SqDecode args{stored, row_count(codes), 1, output_data<float>(decoded)};
  if (args.rows > 0) run<Backend>(call, torchpq::sq_decode, args);
  return decoded;
}

TORCHPQ_REGISTER(sq_encode, "(Tensor x, int bits=8) -> (Tensor, Tensor)")
TORCHPQ_REGISTER(sq_decode, "(Tensor codes, Tensor scales, SymInt dim, int bits=8) -> Tensor")

}  // namespace
}  // namespace torchpq::ops
