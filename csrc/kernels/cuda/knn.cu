#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/knn.h"

namespace torchpq {
namespace cuda {
namespace {

// Narrows points as they stream past. product_scan.cuh describes the interface.
template <class T>
struct PointRows {
  struct Fetched {
    Four<T> front, back;
  };

  const T* points;
  int dim;
  bool fours;
  const float* centre;
  const float* scale_source;
  float scale = 0;

  __device__ void open(void*) { scale = *scale_source; }

  __device__ Fetched fetch(uint32_t row, int chunk) const {
    const T* point = points + int64_t{row} * static_cast<uint32_t>(dim);
    return {load_four(point, 8 * chunk, dim, fours), load_four(point, 8 * chunk + 4, dim, fours)};
  }

  __device__ uint4 decode(Fetched fetched, int chunk) const {
    const auto narrow = [&](Four<T> x, float4 middle) {
      return uint2{
          pack_halves(fmaf(x[0], scale, -middle.x * scale), fmaf(x[1], scale, -middle.y * scale)),
          pack_halves(fmaf(x[2], scale, -middle.z * scale), fmaf(x[3], scale, -middle.w * scale))};
    };
    const auto* middles = reinterpret_cast<const float4*>(centre) + 2 * chunk;
    const uint2 front = narrow(fetched.front, __ldg(middles)),
                back = narrow(fetched.back, __ldg(middles + 1));
    return {front.x, front.y, back.x, back.y};
  }
};

template <class T>
void search_points(CudaContext& context, const Knn& args, const T* points) {
  const Device device = Device::current();
  const int dim = narrow_size(args.dim, "the width of points");
  const Problem problem{
      args.top.queries, {args.top.rows}, args.top.mask, Results(args.top, args.metric)};
  const FloatQueries queries{args.queries, nullptr, dim, args.metric};
  const PointScorer<T> scorer(queries, points);
  const Padding padding(dim, dim, dim);
  const double row = 1 + dim * (sizeof(T) + 2) / 50.0;
  const RowCosts costs{row, 0, row + 2, 25.0 * sizeof(T), padding.steps(), 0, false};

  QueryList left;
  if (const auto plan =
          plan_bounded_scan(device, problem, costs, exact_scan_cycles(problem, costs))) {
    const Frame frame = measure_frame(context, {args.points, args.top.rows, dim}, padding);
    const PointRows<T> rows{points, dim, in_fours(points, dim), frame.centre, frame.scale};
    const FloatBound bound{args.metric, Rounding(frame.positions)};
    left = bounded_scan(
        context, device, problem, *plan,
        [&](const Problem& batch, int64_t first, const Workspace& workspace) {
          prepare_pairs(context, batch, workspace, queries, first, frame);
        },
        [&](const ProductScan& scan) { scan_products(context, scan, rows, bound); }, scorer);
  }
  exact_scan(context, device, problem, scorer, left);
}

}  // namespace
}  // namespace cuda

void knn(CudaContext& context, const Knn& args) {
  cuda::with_elements(args.points,
                      [&](const auto* points) { cuda::search_points(context, args, points); });
}

}  // namespace torchpq
