#include "kernels/knn.h"

#include "ops/backends.h"
#include "ops/search_results.h"

namespace torchpq::ops {
namespace {

template <class Backend>
ScoresAndRows knn(const Tensor& queries, const Tensor& points, int64_t k, const Text& metric,
                  const std::optional<Tensor>& mask) {
  Call call("knn", "queries", queries);
  call.check(points.dim() == 2 && points.size(1) >= 1,
             "points must have shape [N, D] with D >= 1, got ", Described{points});
  call.check_width("queries", queries, points.size(1), "that of points, which are [N, D]");
  const auto results = search_results<float>(call, queries, points.size(0), k, mask);
  const Knn args{call.float32("queries", queries), call.floats("points", points), points.size(1),
                 call.metric(metric), results.top};
  if (!results.empty()) run<Backend>(call, torchpq::knn, args);
  return results.tensors;
}

TORCHPQ_REGISTER(knn,
                 "(Tensor queries, Tensor points, SymInt k, str metric='l2', Tensor? mask=None) -> "
                 "(Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
