#include "kernels/pq_search.h"

#include "ops/backends.h"
#include "ops/pq_search_arguments.h"

namespace torchpq::ops {
namespace {

template <class Backend>
ScoresAndRows pq_search(const Tensor& queries, const Tensor& codebook, const Tensor& codes,
                        int64_t k, const Text& metric, const std::optional<Tensor>& mask) {
  Call call("pq_search", "queries", queries);
  const auto [args, results] = pq_search_arguments(call, queries, codebook, codes, k, metric, mask);
  if (!results.empty()) run<Backend>(call, torchpq::pq_search, args);
  return results.tensors;
}

TORCHPQ_REGISTER(pq_search,
                 "(Tensor queries, Tensor codebook, Tensor codes, SymInt k, str metric='l2', "
                 "Tensor? mask=None) -> (Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
