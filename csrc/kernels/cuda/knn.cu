#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/float_scan.cuh"
#include "kernels/cuda/search/point_rows.cuh"
#include "kernels/knn.h"

namespace torchpq {
namespace cuda {
namespace {

template <class T>
void search_points(CudaContext& context, const Knn& args, const T* points) {
  const Device device = Device::current();
  const int dim = narrow_size(args.dim, "the width of points");
  const Problem problem{
      args.top.queries, {args.top.rows}, args.top.mask, Results(args.top, args.metric)};
  const FloatQueries queries{args.queries, nullptr, dim, args.metric};
  const PointScorer<T> scorer(queries, points);
  const Padding padding(dim, dim, dim);
  const double row = 1 + dim * (sizeof(T) + 2) / 64.0;
  const RowCosts costs{
      .exact_row = row, .rescore_row = 2 * row, .decode_row = 2 * row, .steps = padding.steps()};

  QueryList left;
  if (const auto plan =
          plan_bounded_scan(device, problem, costs, exact_scan_cycles(problem, costs))) {
    const Frame frame = measure_frame(context, {args.points, args.top.rows, dim}, padding);
    left = bounded_float_scan(context, device, problem, *plan, frame, PointRows(args.points, frame),
                              scorer);
  }
  exact_scan(context, device, problem, costs, scorer, left);
}

}  // namespace
}  // namespace cuda

void knn(CudaContext& context, const Knn& args) {
  cuda::with_elements(args.points,
                      [&](const auto* points) { cuda::search_points(context, args, points); });
}

}  // namespace torchpq
