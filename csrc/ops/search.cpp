#include "ops/search_call.h"

namespace torchpq::ops {
namespace {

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
  const Bits rows = bits_in(call, "queries", queries, codes);
  SearchCall<Backend> search(call, queries, codes.size(0), k, Metric::kHamming, mask);
  search.args.top.sorted = sorted;
  return search.top_k(rows);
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

// knn over the centroids, ivfpq_search, and the ids of the rows found. Saved scripts call it.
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
  search.set_ids(ids, codes.size(0));
  const Tensor found_ids = search.report_ids();
  return std::tuple_cat(search.top_k(rows), std::tuple(found_ids));
}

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
