// The bounded scan of float rows, whether they are stored as points or as codes.
#pragma once

#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/cuda/search/float_bound.cuh"

namespace torchpq::cuda {

template <class Rows, class Scorer>
QueryList bounded_float_scan(CudaContext& context, const Device& device, const Problem& problem,
                             const BoundedPlan& plan, const Frame& frame, const Rows& rows,
                             const Scorer& scorer) {
  const auto prepare = [&](const Problem& batch, int64_t first, const Workspace& workspace) {
    prepare_pairs(context, batch, workspace, scorer.queries, first, frame);
  };
  const FloatBound bound{scorer.queries.metric, Rounding(frame.positions)};
  return bounded_scan(context, device, problem, plan, prepare, rows, bound, scorer);
}

}  // namespace torchpq::cuda
