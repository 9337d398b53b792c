#include "kernels/cuda/search/float_bound.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kPairLanes = 8;  // so that they cover one step with a Four each
constexpr int kThreads = 256;

struct PairPreparation {
  Problem batch;
  Workspace workspace;
  FloatQueries queries;  // from the batch's first
  Frame frame;
  int warp_pairs;
};

// One lane's share of a pair. kDense: vectors need no padding but at their end, and come in Fours.
template <bool kDense>
struct PairLane {
  const PairPreparation& job;
  Query query;
  const float* frame_centre;
  float scale;

  // Both return whether the bound holds for the pair. `vector` is -1 to store nothing.
  __device__ bool prepare_l2(int vector, float4& terms) const {
    float squared = 0;
    for_steps([&](int step, Four<float> own, Four<float> centroid, Four<float> centre) {
      float values[4];
      for (int i = 0; i < 4; ++i) values[i] = ((own[i] - centroid[i]) - centre[i]) * scale;
      squared += store(vector, step, values);
    });
    squared = sum_over_lanes(squared, kPairLanes);
    terms = {squared, quick_sqrt(squared), scale, 1 / scale};
    return isfinite(squared);
  }

  __device__ bool prepare_ip(int vector, float4& terms) const {
    float squared = 0, product = 0, magnitude = 0;
    for_steps([&](int, Four<float> own, Four<float> centroid, Four<float> centre) {
      for (int i = 0; i < 4; ++i) {
        squared = fmaf(own[i], own[i], squared);
        product = fmaf(own[i], centroid[i] + centre[i], product);
        magnitude = fmaf(fabsf(own[i]), fabsf(centroid[i]) + fabsf(centre[i]), magnitude);
      }
    });
    squared = sum_over_lanes(squared, kPairLanes);
    magnitude = sum_over_lanes(magnitude, kPairLanes);
    const float length = job.queries.is_cosine ? 1 : sqrtf(squared);
    const float shrink = length / FloatBound::kQueryLength, unit = shrink / scale;
    const float error = fmaf(magnitude, 0x1p-24f * (job.frame.positions / 4 + 48), FLT_MIN);
    terms = {sum_over_lanes(product, kPairLanes), error, unit, 0};
    if (vector >= 0) {
      const float stretch = 1 / shrink;
      for_steps([&](int step, Four<float> own, auto...) {
        store(vector, step,
              {own[0] * stretch, own[1] * stretch, own[2] * stretch, own[3] * stretch});
      });
    }
    return squared > 1e-32f && unit > 1e-36f && unit < 1e26f && magnitude < 1e37f;
  }

 private:
  __device__ static int first_position(int step) {
    return 4 * (kPairLanes * step + threadIdx.x % kPairLanes);
  }

  __device__ Four<float> padded_four(const float* vector, int step) const {
    const int first = first_position(step);
    Four<float> four;
    if (kDense) four = load_four(vector, first, vector ? job.queries.dim : 0, true);
    for (int i = 0; i < 4 && !kDense; ++i) {
      const int dim = job.frame.padding.source(first + i);
      four.values[i] = vector && dim >= 0 ? vector[dim] : 0;
    }
    return four;
  }

  // Calls body(step, query, centroid, centre), with the loads of several steps in flight.
  template <class Body>
  __device__ void for_steps(const Body& body) const {
    constexpr int kTogether = kDense ? 4 : 2;
    const int steps = job.workspace.plan.steps;
#pragma unroll 1
    for (int first = 0; first < steps; first += kTogether) {
      Four<float> own[kTogether], centroid[kTogether];
      for (int i = 0; i < kTogether; ++i) {
        own[i] = padded_four(query.values, first + i);
        centroid[i] = padded_four(query.centroid, first + i);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const auto centre = load_piece<4>(frame_centre + first_position(min(first + i, steps - 1)));
        if (first + i < steps) body(first + i, own[i], centroid[i], centre);
      }
    }
  }

  // Returns the squared length of the narrowed values.
  __device__ float store(int vector, int step, const float (&values)[4]) const {
    const uint32_t front = pack_halves(values[0], values[1]),
                   back = pack_halves(values[2], values[3]);
    if (vector >= 0) {
      job.workspace.store_word(vector, step, threadIdx.x % kPairLanes * 2, front);
      job.workspace.store_word(vector, step, threadIdx.x % kPairLanes * 2 + 1, back);
    }
    return add_squares(add_squares(0, front), back);
  }
};

template <bool kDense>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_pairs_kernel(const __grid_constant__ PairPreparation job, Divider by_nprobe) {
  const Workspace& workspace = job.workspace;
  const float scale = job.frame.find_scale();
  if (grid_thread() == 0) *job.frame.scale = scale;
  const int nprobe = static_cast<int>(job.batch.lists.nprobe),
            pairs = static_cast<int>(job.batch.queries) * nprobe;
  // Each lane looks one of its warp's pairs up, so that they share the wait.
  const int first = static_cast<int>(grid_thread() / kWarp) * job.warp_pairs;
  if (first >= pairs) return;
  const int looked_up = min(first + lane_id(), pairs - 1),
            its_list = job.batch.lists.probed(looked_up);
  const int its_place =
      first + lane_id() < pairs ? workspace.grouping.place(looked_up, its_list) : -1;
#pragma unroll 1
  for (int i = lane_id() / kPairLanes; i < job.warp_pairs; i += kWarp / kPairLanes) {
    const int query = by_nprobe.divide(min(first + i, pairs - 1)),
              list = __shfl_sync(kAllLanes, its_list, i),
              place = __shfl_sync(kAllLanes, its_place, i);
    const PairLane<kDense> lane{job,
                                job.queries.at(query, job.batch.lists.flat() ? 0 : max(list, 0)),
                                job.frame.centre_of(max(list, 0)), scale};
    float4 terms;
    const bool bounded = job.queries.metric == Metric::kL2
                             ? lane.prepare_l2(place, terms)
                             : lane.prepare_ip(first + i == query * nprobe ? query : -1, terms);
    if (place < 0 || threadIdx.x % kPairLanes != 0) continue;
    workspace.enter_pair(place, {query, FloatBound::sample_start(job.queries.metric, terms)},
                         terms);
    if (!bounded) *workspace.candidates.count(query) = Candidates::kOverflowed;
  }
}

// Each zone decodes all rows again, which only many queries repay.
Zones zones_for(const Job& job, const BoundedPlan& plan, const FloatQueries& queries,
                int64_t table_bytes) {
  const Problem& problem = job.problem;
  const bool are_many = problem.queries >= Zones::kMost * kQueriesAtOnce;
  if (!problem.lists.flat() || queries.metric != Metric::kL2 || table_bytes > kScratchLimit / 64 ||
      !affords(are_many ? plan.cycles : 0, 4 * launch_cycles(job.device))) {
    return {};
  }
  return find_zones(job.context, queries.values, problem.queries, queries.dim);
}

}  // namespace

NarrowedQueries::NarrowedQueries(const Job& job, const BoundedPlan& plan,
                                 const FloatQueries& queries, const Sample& sample,
                                 const Padding& padding, int64_t table_bytes)
    : queries(queries),
      zones(zones_for(job, plan, queries, table_bytes)),
      frame(measure_frame(job.context, sample, padding, zones, queries.centroids)) {}

void NarrowedQueries::prepare(CudaContext& context, const Problem& batch, int64_t first_query,
                              const Workspace& workspace) const {
  const int64_t pairs = batch.queries * batch.lists.nprobe;
  const int warp_pairs =
      power_of_two(pairs / (64 * Device::current().processors), kWarp / kPairLanes, kWarp);
  PairPreparation job{batch, workspace, queries, frame, warp_pairs};
  job.queries.values += first_query * queries.dim;
  const bool dense = queries.in_fours() && frame.padding.width == frame.padding.padded_width;
  launch(context, dense ? prepare_pairs_kernel<true> : prepare_pairs_kernel<false>,
         {ceil_div<int64_t>(pairs, warp_pairs * kThreads / kWarp), kThreads}, job,
         Divider(batch.lists.nprobe));
}

}  // namespace torchpq::cuda
