#include "kernels/ivfpq_search.h"

#include "ops/backends.h"
#include "ops/pq_search_arguments.h"

namespace torchpq::ops {
namespace {

const int64_t* list_bounds(Call& call, const char* name, const Tensor& bounds, int64_t lists) {
  call.check_dims(name, bounds, 1, "[L]");
  call.check_width(name, bounds, lists, "one entry for each centroid");
  return call.int64(name, bounds);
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
  call.check_dims("centroids", centroids, 2, "[L, D]");
  call.check_width("centroids", centroids, search.codebook.dim(), "the codebook's M * dsub");
  const int64_t lists = centroids.size(0);
  const IvfpqSearch args{search,
                         call.int64("probes", probes),
                         probes.size(-1),
                         lists,
                         call.float32("centroids", centroids),
                         list_bounds(call, "list_starts", list_starts, lists),
                         list_bounds(call, "list_ends", list_ends, lists)};
  if (!results.empty()) run<Backend>(call, torchpq::ivfpq_search, args);
  return results.tensors;
}

TORCHPQ_REGISTER(ivfpq_search,
                 "(Tensor queries, Tensor probes, Tensor centroids, Tensor codebook, Tensor codes, "
                 "Tensor list_starts, Tensor list_ends, SymInt k, str metric='l2', Tensor? "
                 "mask=None) -> (Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
