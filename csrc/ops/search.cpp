#include "ops/code_arguments.h"
#include "ops/search_call.h"

namespace torchpq::ops {
namespace {

Points plain_points(Call& call, const Tensor& queries, const Tensor& points) {
  call.check(points.dim() == 2 && points.size(1) >= 1,
             "points must have shape [N, D] with D >= 1, got ", Described{points});
  call.check_width("queries", queries, points.size(1), "that of points, which are [N, D]");
  return {call.floats("points", points), points.size(1)};
}

template <class Backend>
ScoresAndRows knn(const Tensor& queries, const Tensor& points, int64_t k, const Text& metric,
                  const std::optional<Tensor>& mask) {
  Call call("knn", "queries", queries);
  const Points rows = plain_points(call, queries, points);
  return SearchCall<Backend>(call, queries, points.size(0), k, call.metric(metric), mask)
      .top_k(rows);
}

template <class Backend>
ScoresAndRows hamming_topk(const Tensor& queries, const Tensor& codes, int64_t k, bool sorted,
                           const std::optional<Tensor>& mask) {
  Call call("hamming_topk", "queries", queries);
  // Distances are int32, and its largest value marks an empty slot.
  call.check(codes.dim() == 2 && codes.size(1) >= 1 && codes.size(1) <= INT32_MAX / 8,
             "codes must have shape [N, B] with 1 <= B < 2**28, got ", Described{codes});
  call.check_width("queries", queries, codes.size(1), "that of codes");
  SearchCall<Backend> search(call, queries, codes.size(0), k, Metric::kHamming, mask);
  search.args.top.sorted = sorted;
  return search.top_k(Bits{call.binary_codes("codes", codes), codes.size(1)});
}

PqCodes pq_codes(Call& call, const Tensor& queries, const Tensor& codebook, const Tensor& codes) {
  const CodeFormat format = codebook_format(call, codebook);
  const Codebook book = codebook_for(call, codebook, "queries", queries);
  call.check_dims("codes", codes, 2, "[N, B]");
  return {codes_in(call, codes, format), format, book};
}

template <class Backend>
ScoresAndRows pq_search(const Tensor& queries, const Tensor& codebook, const Tensor& codes,
                        int64_t k, const Text& metric, const std::optional<Tensor>& mask) {
  Call call("pq_search", "queries", queries);
  const PqCodes rows = pq_codes(call, queries, codebook, codes);
  return SearchCall<Backend>(call, queries, codes.size(0), k, call.metric(metric), mask)
      .top_k(rows);
}

template <class Backend>
ScoresAndRows ivfpq_search(const Tensor& queries, const Tensor& probes, const Tensor& centroids,
                           const Tensor& codebook, const Tensor& codes, const Tensor& list_starts,
                           const Tensor& list_ends, int64_t k, const Text& metric,
                           const std::optional<Tensor>& mask) {
  Call call("ivfpq_search", "queries", queries);
  const PqCodes rows = pq_codes(call, queries, codebook, codes);
  SearchCall<Backend> search(call, queries, codes.size(0), k, call.metric(metric), mask);
  search.set_lists(centroids, list_starts, list_ends);
  search.set_probes(probes);
  return search.top_k(rows);
}

// knn over the centroids, ivfpq_search, and the ids of the rows found. As three ops, a search of a
// few queries would spend most of its time in the dispatcher.
template <class Backend>
ScoresRowsAndIds _probe_and_search(const Tensor& queries, const Tensor& centroids,
                                   const Tensor& codebook, const Tensor& codes, const Tensor& ids,
                                   const Tensor& list_starts, const Tensor& list_ends,
                                   int64_t nprobe, int64_t k, const Text& metric,
                                   const std::optional<Tensor>& mask) {
  Call call("_probe_and_search", "queries", queries);
  const PqCodes rows = pq_codes(call, queries, codebook, codes);
  SearchCall<Backend> search(call, queries, codes.size(0), k, call.metric(metric), mask);
  search.set_lists(centroids, list_starts, list_ends);
  search.probe(nprobe);  // first, so that a GPU works while the results are allocated
  const Tensor found_ids = search.report_ids(ids);
  return std::tuple_cat(search.top_k(rows), std::tuple(found_ids));
}

// The whole search of a PQIndex.
template <class Backend>
ScoresRowsAndIds _search_pq_codes(const Tensor& queries, const Tensor& codebook,
                                  const Tensor& codes, const Tensor& ids,
                                  const std::optional<Tensor>& centroids,
                                  const std::optional<Tensor>& list_starts,
                                  const std::optional<Tensor>& list_ends, int64_t nprobe,
                                  int64_t count, int64_t k, const Text& metric,
                                  const std::optional<Tensor>& mask) {
  Call call("_search_pq_codes", "queries", queries);
  const PqCodes rows = pq_codes(call, queries, codebook, codes);
  SearchCall<Backend> search(call, queries, codes.size(0), k, call.metric(metric), mask);
  const Tensor found_ids = search.open_index(ids, centroids, list_starts, list_ends, nprobe, count);
  return std::tuple_cat(search.top_k(rows), std::tuple(found_ids));
}

// The whole search of a FlatIndex or an IVFFlatIndex. Centroids only choose the lists.
template <class Backend>
ScoresRowsAndIds _search_points(const Tensor& queries, const Tensor& points, const Tensor& ids,
                                const std::optional<Tensor>& centroids,
                                const std::optional<Tensor>& list_starts,
                                const std::optional<Tensor>& list_ends, int64_t nprobe,
                                int64_t count, int64_t k, const Text& metric,
                                const std::optional<Tensor>& mask) {
  Call call("_search_points", "queries", queries);
  const Points rows = plain_points(call, queries, points);
  SearchCall<Backend> search(call, queries, points.size(0), k, call.metric(metric), mask);
  const Tensor found_ids = search.open_index(ids, centroids, list_starts, list_ends, nprobe, count);
  search.args.lists.centroids = nullptr;
  return std::tuple_cat(search.top_k(rows), std::tuple(found_ids));
}

// The whole search of an SQIndex or an IVFSQIndex.
template <class Backend>
ScoresRowsAndIds _search_scalar_codes(const Tensor& queries, const Tensor& codes,
                                      const Tensor& scales, int64_t bits, const Tensor& ids,
                                      const std::optional<Tensor>& centroids,
                                      const std::optional<Tensor>& list_starts,
                                      const std::optional<Tensor>& list_ends, int64_t nprobe,
                                      int64_t count, int64_t k, const Text& metric,
                                      const std::optional<Tensor>& mask) {
  Call call("_search_scalar_codes", "queries", queries);
  call.check_dims("queries", queries, 1, "[..., D]");
  call.check_dims("codes", codes, 2, "[N, B]");
  const ScalarCodes rows =
      scalar_codes(call, codes, scales, scalar_format(call, queries.size(-1), bits));
  SearchCall<Backend> search(call, queries, codes.size(0), k, call.metric(metric), mask);
  const Tensor found_ids = search.open_index(ids, centroids, list_starts, list_ends, nprobe, count);
  return std::tuple_cat(search.top_k(rows), std::tuple(found_ids));
}

#define TORCHPQ_INDEX_SEARCH                                                               \
  "Tensor ids, Tensor? centroids, Tensor? list_starts, Tensor? list_ends, SymInt nprobe, " \
  "SymInt count, SymInt k, str metric='l2', Tensor? mask=None) -> (Tensor, Tensor, Tensor)"

TORCHPQ_REGISTER(_search_pq_codes,
                 "(Tensor queries, Tensor codebook, Tensor codes, " TORCHPQ_INDEX_SEARCH)
TORCHPQ_REGISTER(_search_points, "(Tensor queries, Tensor points, " TORCHPQ_INDEX_SEARCH)
TORCHPQ_REGISTER(_search_scalar_codes,
                 "(Tensor queries, Tensor codes, Tensor scales, int bits, " TORCHPQ_INDEX_SEARCH)
TORCHPQ_REGISTER(knn,
                 "(Tensor queries, Tensor points, SymInt k, str metric='l2', Tensor? mask=None) -> "
                 "(Tensor, Tensor)")
TORCHPQ_REGISTER(hamming_topk,
                 "(Tensor queries, Tensor codes, SymInt k, bool sorted=True, Tensor? mask=None) -> "
                 "(Tensor, Tensor)")
TORCHPQ_REGISTER(pq_search,
                 "(Tensor queries, Tensor codebook, Tensor codes, SymInt k, str metric='l2', "
                 "Tensor? mask=None) -> (Tensor, Tensor)")
TORCHPQ_REGISTER(ivfpq_search,
                 "(Tensor queries, Tensor probes, Tensor centroids, Tensor codebook, Tensor codes, "
                 "Tensor list_starts, Tensor list_ends, SymInt k, str metric='l2', Tensor? "
                 "mask=None) -> (Tensor, Tensor)")
TORCHPQ_REGISTER(_probe_and_search,
                 "(Tensor queries, Tensor centroids, Tensor codebook, Tensor codes, Tensor ids, "
                 "Tensor list_starts, Tensor list_ends, SymInt nprobe, SymInt k, str metric='l2', "
                 "Tensor? mask=None) -> (Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
