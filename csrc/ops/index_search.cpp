// The whole search of each kind of index. As separate ops, a search of a few queries would spend
// most of its time in the dispatcher.
#include "ops/placing.h"
#include "ops/search_call.h"

namespace torchpq::ops {
namespace {

using Optional = std::optional<Tensor>;

Metric index_metric(const Call& call, const Text& text) {
  return text.value == "cosine" ? Metric::kCosine : call.metric(text);
}

// All but the candidates and the results.
Refinement refinement(Call& call, const Tensor& queries, Metric metric, const Tensor& vectors,
                      const Tensor& scales, const Tensor& center) {
  const bool is_half = vectors.scalar_type() == ScalarType::Half;
  call.check(vectors.dim() == 2 && vectors.size(1) >= 1 &&
                 (is_half || vectors.scalar_type() == ScalarType::Byte),
             "vectors must be float16 or uint8 [N, D] with D >= 1, got ", Described{vectors});
  call.check_width("queries", queries, vectors.size(1), "that of vectors");
  call.check_dims("vector_scales", scales, 1, "[N]");
  call.check_width("vector_scales", scales, vectors.size(0), "one entry for each row of vectors");
  call.check_dims("vector_center", center, 1, "[D]");
  call.check_width("vector_center", center, vectors.size(1), "that of vectors");
  return {.queries = call.float32("queries", queries),
          .count = row_count(queries),
          .dim = vectors.size(1),
          .metric = metric,
          .rows = vectors.size(0),
          .values = is_half ? call.floats("vectors", vectors).data : call.bytes("vectors", vectors),
          .bits = is_half ? 16 : 8,
          .scales = call.float32("vector_scales", scales),
          .centre = call.float32("vector_center", center)};
}

// The arguments that follow each op's rows. A flat index has no list bounds, at most one centroid,
// and `count` rows in use. With `refine` above 0, the best k * refine are ranked again by vectors.
// clang-format off
#define TORCHPQ_INDEX_SCHEMA \
  "Tensor ids, Tensor? centroids, Tensor? list_starts, Tensor? list_ends, SymInt nprobe, " \
  "SymInt count, SymInt k, str metric='l2', Tensor? mask=None, Tensor? rotation=None, " \
  "SymInt refine=0, Tensor? vectors=None, Tensor? vector_scales=None, " \
  "Tensor? vector_center=None) -> (Tensor, Tensor, Tensor)"
#define TORCHPQ_INDEX_PARAMETERS \
  const Tensor& ids, const Optional& centroids, const Optional& starts, const Optional& ends, \
  int64_t nprobe, int64_t count, int64_t k, const Text& metric, const Optional& mask, \
  const Optional& rotation, int64_t refine, const Optional& vectors, \
  const Optional& vector_scales, const Optional& vector_center
#define TORCHPQ_INDEX_ARGUMENTS \
  {ids, centroids, starts, ends, nprobe, count, k, metric, mask, rotation, refine, vectors, \
   vector_scales, vector_center}
// clang-format on

struct Index {
  const Tensor& ids;
  const Optional &centroids, &starts, &ends;
  int64_t nprobe, count, k;
  const Text& metric;
  const Optional &mask, &rotation;
  int64_t refine;
  const Optional &vectors, &vector_scales, &vector_center;
};

template <class Backend>
class IndexSearch {
 public:
  IndexSearch(Call& call, const Tensor& queries, const Index& index)
      : call_(call),
        index_(index),
        metric_(index_metric(call, index.metric)),
        prepared_(metric_ == Metric::kCosine ? normalized<Backend>(call, "queries", queries)
                                             : queries),
        placed_(index.rotation ? rotated<Backend>(call, "queries", prepared_, *index.rotation)
                               : prepared_) {}

  // The queries as the rows see them.
  const Tensor& placed() const { return placed_; }

  template <class Rows>
  ScoresRowsAndIds among(const Rows& rows, int64_t stored) {
    return among(rows, stored, placed_, metric_);
  }

  template <class Rows>
  ScoresRowsAndIds among(const Rows& rows, int64_t stored, const Tensor& queries, Metric metric) {
    call_.check(index_.refine >= 0, "refine must be at least 0, got ", index_.refine);
    SearchCall<Backend> search(call_, queries, stored, index_.k, metric, index_.mask);
    open_lists(search);  // first, so that a GPU works while the results are allocated
    if (std::is_same_v<Rows, Points>) search.args.lists.centroids = nullptr;
    const Tensor ids = search.report_ids(index_.ids, stored);
    return std::tuple_cat(index_.refine > 0 ? refined(search, rows, stored) : search.top_k(rows),
                          std::tuple(ids));
  }

 private:
  void open_lists(SearchCall<Backend>& search) const {
    Lists& lists = search.args.lists;
    call_.check(index_.count >= 0 && index_.count <= lists.rows, "count must be 0 to ", lists.rows,
                ", got ", index_.count);
    if (index_.centroids && index_.starts && index_.ends) {
      search.set_lists(*index_.centroids, *index_.starts, *index_.ends);
      search.probe(index_.nprobe);
      return;
    }
    if (index_.centroids) search.set_centroids(*index_.centroids);
    call_.check(!index_.starts && !index_.ends && lists.count == 1,
                "centroids, list_starts and list_ends must come together, but for one centroid");
    lists.rows = index_.count;
  }

  // In batches of queries whose candidates fit a part of the scratch memory.
  template <class Rows>
  ScoresAndRows refined(SearchCall<Backend>& search, const Rows& rows, int64_t stored) {
    if (!index_.vectors || !index_.vector_scales || !index_.vector_center)
      call_.fail("refine needs vectors, vector_scales and vector_center");
    Refinement second = refinement(call_, prepared_, metric_, *index_.vectors,
                                   *index_.vector_scales, *index_.vector_center);
    call_.check(second.rows == stored, "vectors must have ", stored, " rows, got ", second.rows);
    ScoresAndRows found = search.report_scores_and_rows(ScalarType::Float);
    Search first = search.args;
    const int64_t count = first.count, k = first.top.k;
    if (count == 0 || k == 0) return found;

    const int64_t most = std::max<int64_t>(first.lists.rows, 1);
    second.each = index_.refine > most / k ? most : k * index_.refine;
    const int64_t batch =
        std::clamp<int64_t>(kScratchLimit / 8 / kSlotBytes / second.each, 1, count);
    second.top = std::exchange(first.top, search.scratch_top(second.each, batch));
    first.top.mask = std::exchange(second.top.mask, nullptr);
    second.candidates = first.top.indices;
    for (int64_t done = 0; done < count; done += batch) {
      if (done > 0) skip(first, second, batch, search.query_bytes());
      first.count = second.count = std::min(batch, count - done);
      run<Backend>(call_, torchpq::search, first, rows);
      run<Backend>(call_, torchpq::refine, second);
    }
    return found;
  }

  static void skip(Search& first, Refinement& second, int64_t queries, int64_t query_bytes) {
    first.queries = static_cast<const char*>(first.queries) + queries * query_bytes;
    first.lists = first.lists.from_query(queries);
    second.queries += queries * second.dim;
    second.top.scores = static_cast<float*>(second.top.scores) + queries * second.top.k;
    second.top.indices += queries * second.top.k;
    second.top.ids += queries * second.top.k;
  }

  Call& call_;
  Index index_;
  Metric metric_;
  Tensor prepared_;
  Tensor placed_;
};

template <class Backend>
ScoresRowsAndIds _search_pq_codes(const Tensor& queries, const Tensor& codebook,
                                  const Tensor& codes, TORCHPQ_INDEX_PARAMETERS) {
  Call call("_search_pq_codes", "queries", queries);
  IndexSearch<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const PqCodes rows = pq_codes(call, search.placed(), codebook, codes);
  return search.among(rows, codes.size(0));
}

// Centroids only choose the lists.
template <class Backend>
ScoresRowsAndIds _search_points(const Tensor& queries, const Tensor& points,
                                TORCHPQ_INDEX_PARAMETERS) {
  Call call("_search_points", "queries", queries);
  IndexSearch<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const Points rows = plain_points(call, search.placed(), points);
  return search.among(rows, points.size(0));
}

template <class Backend>
ScoresRowsAndIds _search_scalar_codes(const Tensor& queries, const Tensor& codes,
                                      const Tensor& scales, int64_t bits,
                                      TORCHPQ_INDEX_PARAMETERS) {
  Call call("_search_scalar_codes", "queries", queries);
  call.check_dims("queries", queries, 1, "[..., D]");
  call.check_dims("codes", codes, 2, "[N, B]");
  IndexSearch<Backend> search(call, queries, TORCHPQ_INDEX_ARGUMENTS);
  const CodeFormat format = scalar_format(call, search.placed().size(-1), bits);
  return search.among(scalar_codes(call, codes, scales, format), codes.size(0));
}

// The rows nearest to `hashed`, refined for `queries`. Without refinement, hamming_topk serves.
template <class Backend>
ScoresRowsAndIds _search_bits(const Tensor& queries, const Tensor& hashed, const Tensor& codes,
                              TORCHPQ_INDEX_PARAMETERS) {
  Call call("_search_bits", "queries", queries);
  const Bits rows = bits_in(call, "hashed", hashed, codes);
  call.check(hashed.scalar_type() == ScalarType::Byte, "hashed must be uint8, got ", Described{hashed});
  call.check(refine >= 1 && !centroids && !rotation,
             "refine must be at least 1, and centroids and rotation None");
  call.check(queries.dim() >= 1 && with_last(hashed, {}) == with_last(queries, {}),
             "hashed must have the leading dimensions of queries, ", Described{queries}, ", got ",
             Described{hashed});
  return IndexSearch<Backend>(call, queries, TORCHPQ_INDEX_ARGUMENTS)
      .among(rows, codes.size(0), hashed, Metric::kHamming);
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
  Refinement args = refinement(call, prepared, by, vectors, vector_scales, vector_center);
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

TORCHPQ_REGISTER(_search_pq_codes,
                 "(Tensor queries, Tensor codebook, Tensor codes, " TORCHPQ_INDEX_SCHEMA)
TORCHPQ_REGISTER(_search_points, "(Tensor queries, Tensor points, " TORCHPQ_INDEX_SCHEMA)
TORCHPQ_REGISTER(_search_scalar_codes,
                 "(Tensor queries, Tensor codes, Tensor scales, int bits, " TORCHPQ_INDEX_SCHEMA)
TORCHPQ_REGISTER(_search_bits,
                 "(Tensor queries, Tensor hashed, Tensor codes, " TORCHPQ_INDEX_SCHEMA)
TORCHPQ_REGISTER(_refine,
                 "(Tensor queries, Tensor rows, Tensor vectors, Tensor vector_scales, Tensor "
                 "vector_center, SymInt k, str metric='l2') -> (Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
