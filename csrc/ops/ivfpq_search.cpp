#include "kernels/ivfpq_search.h"

#include "kernels/knn.h"
#include "ops/backends.h"
#include "ops/pq_search_arguments.h"

namespace torchpq::ops {
namespace {

const int64_t* list_bounds(Call& call, const char* name, const Tensor& bounds, int64_t lists) {
  call.check_dims(name, bounds, 1, "[L]");
  call.check_width(name, bounds, lists, "one entry for each centroid");
  return call.int64(name, bounds);
}

// Without its probes.
IvfpqSearch in_lists(Call& call, const PqSearch& search, const Tensor& centroids,
                     const Tensor& list_starts, const Tensor& list_ends) {
  call.check_dims("centroids", centroids, 2, "[L, D]");
  call.check_width("centroids", centroids, search.codebook.dim(), "the codebook's M * dsub");
  const int64_t lists = centroids.size(0);
  return {.search = search,
          .probes = nullptr,
          .nprobe = 0,
          .lists = lists,
          .centroids = call.float32("centroids", centroids),
          .list_starts = list_bounds(call, "list_starts", list_starts, lists),
          .list_ends = list_bounds(call, "list_ends", list_ends, lists)};
}

template <class Backend>
ScoresAndRows ivfpq_search(const Tensor& queries, const Tensor& probes, const Tensor& centroids,
                           const Tensor& codebook, const Tensor& codes, const Tensor& list_starts,
                           const Tensor& list_ends, int64_t k, const Text& metric,
                           const std::optional<Tensor>& mask) {
  Call call("ivfpq_search", "queries", queries);
  const auto [search, results] =
      pq_search_arguments(call, queries, codebook, codes, k, metric, mask);
  call.check(probes.dim() >= 1 && with_last(probes, {}) == with_last(queries, {}),
             "probes must have shape [..., P] with the leading dimensions of queries, ",
             Described{queries}, ", got ", Described{probes});
  IvfpqSearch args = in_lists(call, search, centroids, list_starts, list_ends);
  args.probes = call.int64("probes", probes);
  args.nprobe = probes.size(-1);
  if (!results.empty()) run<Backend>(call, torchpq::ivfpq_search, args);
  return results.tensors;
}

// Gives each query the lists of its best centroids.
template <class Backend>
void probe(Call& call, IvfpqSearch& args, int64_t nprobe) {
  const PqSearch& search = args.search;
  args.nprobe = std::min(nprobe, args.lists);
  if (args.nprobe == 0) return;
  const int64_t pairs = search.top.queries * args.nprobe;
  auto* probes =
      static_cast<int64_t*>(call.scratch(pairs * int64_t{sizeof(int64_t) + sizeof(float)}));
  auto* scores = reinterpret_cast<float*>(probes + pairs);
  const TopK<float> top{search.top.queries, args.lists, args.nprobe, nullptr, scores, probes};
  run<Backend>(call, torchpq::knn,
               Knn{search.queries,
                   {args.centroids, Dtype::kFloat32},
                   search.codebook.dim(),
                   search.metric,
                   top});
  args.probes = probes;
}

// knn over the centroids, ivfpq_search, and the ids of the rows found. As three ops, a search of a
// few queries would spend most of its time in the dispatcher.
template <class Backend>
std::tuple<Tensor, Tensor, Tensor> _probe_and_search(const Tensor& queries, const Tensor& centroids,
                                                     const Tensor& codebook, const Tensor& codes,
                                                     const Tensor& ids, const Tensor& list_starts,
                                                     const Tensor& list_ends, int64_t nprobe,
                                                     int64_t k, const Text& metric,
                                                     const std::optional<Tensor>& mask) {
  Call call("_probe_and_search", "queries", queries);
  const auto [search, results] =
      pq_search_arguments(call, queries, codebook, codes, k, metric, mask);
  call.check(nprobe >= 0, "nprobe must be at least 0, got ", nprobe);
  call.check_dims("ids", ids, 1, "[N]");
  call.check_width("ids", ids, search.top.rows, "one entry for each row of codes");
  IvfpqSearch args = in_lists(call, search, centroids, list_starts, list_ends);
  args.search.top.row_ids = call.int64("ids", ids);
  if (!results.empty()) probe<Backend>(call, args, nprobe);

  const auto& [scores, rows] = results.tensors;
  const Tensor found_ids = call.empty(shape_of(rows), ScalarType::Long);
  args.search.top.ids = output_data<int64_t>(found_ids);
  if (!results.empty()) run<Backend>(call, torchpq::ivfpq_search, args);
  return {scores, rows, found_ids};
}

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
