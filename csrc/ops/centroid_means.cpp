#include "kernels/centroid_means.h"

#include "ops/backends.h"

namespace torchpq::ops {
namespace {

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

}  // namespace
}  // namespace torchpq::ops
