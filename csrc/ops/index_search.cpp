// The whole search of each kind of index. As separate ops, a search of a few queries would spend
// most of its time in the dispatcher. Each function is two ops: given k it searches, and given
// thresholds it counts.
#include "ops/index_call.h"

namespace torchpq::ops {
namespace {

template <class Wanted>
constexpr bool kCounts = std::is_same_v<Wanted, Tensor>;

template <class Wanted>
using Found = std::conditional_t<kCounts<Wanted>, Tensor, ScoresRowsAndIds>;

template <class Backend, class Wanted>
Found<Wanted> among_pq_codes(const Tensor& queries, const Tensor& codebook, const Tensor& codes,
                             TORCHPQ_INDEX_PARAMETERS) {
  Call call(kCounts<Wanted> ? "_count_pq_codes" : "_search_pq_codes", "queries", queries);
  IndexCall<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const PqCodes rows = pq_codes(call, search.placed(), codebook, codes);
  return search.among(rows, codes.size(0), wanted);
}

// Centroids only choose the lists.
template <class Backend, class Wanted>
Found<Wanted> among_points(const Tensor& queries, const Tensor& points, TORCHPQ_INDEX_PARAMETERS) {
  Call call(kCounts<Wanted> ? "_count_points" : "_search_points", "queries", queries);
  IndexCall<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const Points rows = plain_points(call, search.placed(), points);
  return search.among(rows, points.size(0), wanted);
}

template <class Backend, class Wanted>
Found<Wanted> among_scalar_codes(const Tensor& queries, const Tensor& codes, const Tensor& scales,
                                 int64_t bits, TORCHPQ_INDEX_PARAMETERS) {
  Call call(kCounts<Wanted> ? "_count_scalar_codes" : "_search_scalar_codes", "queries", queries);
  call.check_dims("queries", queries, 1, "[..., D]");
  call.check_dims("codes", codes, 2, "[N, B]");
  IndexCall<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const CodeFormat format = scalar_format(call, search.placed().size(-1), bits);
  const ScalarCodes rows = scalar_codes(call, codes, scales, format);
  return search.among(rows, codes.size(0), wanted);
}

// The rows nearest to `hashed`, refined for `queries`. Unrefined, the scores are int32 distances,
// and `hashed` may stand in for the queries.
template <class Backend, class Wanted>
Found<Wanted> among_bits(const Tensor& queries, const Tensor& hashed, const Tensor& codes,
                         TORCHPQ_INDEX_PARAMETERS) {
  Call call(kCounts<Wanted> ? "_count_bits" : "_search_bits", "queries", queries);
  const Bits rows = bits_in(call, "hashed", hashed, codes);
  call.check(hashed.scalar_type() == ScalarType::Byte, "hashed must be uint8, got ",
             Described{hashed});
  if (queries.scalar_type() != ScalarType::Byte) call.floats("queries", queries);
  call.check(!centroids && !rotation, "centroids and rotation must be None");
  call.check(queries.dim() >= 1 && with_last(hashed, {}) == with_last(queries, {}),
             "hashed must have the leading dimensions of queries, ", Described{queries}, ", got ",
             Described{hashed});
  IndexCall<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  search.place_as_bits(hashed);
  return search.among(rows, codes.size(0), wanted);
}

// The second stage alone, for distinct `rows` [..., R] that are padded with -1.
template <class Backend>
ScoresAndRows _refine(const Tensor& queries, const Tensor& rows, const Tensor& vectors,
                      const Tensor& vector_scales, const Tensor& vector_center, int64_t k,
                      const Text& metric) {
  Call call("_refine", "queries", queries);
  const Metric by = index_metric(call, metric);
  const Tensor prepared =
      by == Metric::kCosine ? normalized<Backend>(call, "queries", queries) : queries;
  Refinement args{.vectors = fine_vectors(call, prepared, vectors, vector_scales, vector_center),
                  .queries = call.float32("queries", prepared),
                  .count = row_count(prepared),
                  .metric = by,
                  .rows = vectors.size(0)};
  call.check(rows.dim() >= 1 && with_last(rows, {}) == with_last(queries, {}),
             "rows must have shape [..., R] with the leading dimensions of queries, ",
             Described{queries}, ", got ", Described{rows});
  args.candidates = call.int64("rows", rows);
  args.each = rows.size(-1);
  SearchCall<Backend> search(call, prepared, args.rows, k, by, {});
  ScoresAndRows found = search.report_scores_and_rows(ScalarType::Float);
  args.top = search.args.top;
  if (args.count > 0 && k > 0) run<Backend>(call, refine, args);
  return found;
}

// clang-format off
#define TORCHPQ_REGISTER_INDEX(kind, rows) \
  template <class Backend> constexpr auto& _search_##kind = among_##kind<Backend, int64_t>; \
  template <class Backend> constexpr auto& _count_##kind = among_##kind<Backend, Tensor>; \
  TORCHPQ_REGISTER(_search_##kind, "(Tensor queries, " rows ", " \
                   TORCHPQ_INDEX_SCHEMA("SymInt k") " -> (Tensor, Tensor, Tensor)") \
  TORCHPQ_REGISTER(_count_##kind, "(Tensor queries, " rows ", " \
                   TORCHPQ_INDEX_SCHEMA("Tensor thresholds") " -> Tensor")
// clang-format on

TORCHPQ_REGISTER_INDEX(pq_codes, "Tensor codebook, Tensor codes")
TORCHPQ_REGISTER_INDEX(points, "Tensor points")
TORCHPQ_REGISTER_INDEX(scalar_codes, "Tensor codes, Tensor scales, int bits")
TORCHPQ_REGISTER_INDEX(bits, "Tensor hashed, Tensor codes")
TORCHPQ_REGISTER(_refine,
                 "(Tensor queries, Tensor rows, Tensor vectors, Tensor vector_scales, Tensor "
                 "vector_center, SymInt k, str metric='l2') -> (Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
