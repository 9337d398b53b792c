#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kPairLanes = 8;

// A warp a position (they fill whole blocks), over at most 256 evenly spaced values. Those not
// finite are left out.
__global__ void measure_frame_kernel(const __grid_constant__ Sample sample,
                                     const __grid_constant__ Frame frame) {
  constexpr int kPerLane = 8;
  const int position = static_cast<int>(grid_thread() / kWarp),
            dim = frame.padding.source(position);
  const int64_t stride = ceil_div<int64_t>(sample.count, kPerLane * kWarp);
  float values[kPerLane], sum = 0, count = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t index = (i * kWarp + lane_id()) * stride;
    values[i] = dim >= 0 && index < sample.count ? sample.at(index, dim) : NAN;
  }
  for (const float value : values) {
    if (isfinite(value)) sum += value / (kPerLane * kWarp), count += 1.f / (kPerLane * kWarp);
  }
  count = sum_over_lanes(count, kWarp);
  const float centre = sum_over_lanes(sum, kWarp) / fmaxf(count, FLT_MIN);
  float spread = 0;
  for (const float value : values) {
    if (isfinite(value)) spread = fmaxf(spread, fabsf(value - centre));
  }
  spread = max_over_warp(spread);
  if (lane_id() == 0) frame.centre[position] = centre, frame.spread[position] = spread;
}

struct PairPreparation {
  Problem batch;
  Workspace workspace;
  FloatQueries queries;  // from the batch's first
  Frame frame;
  bool fours;

  // Padded positions [first, first + 4) of a query or centroid.
  __device__ Four<float> padded_four(const float* vector, int first) const {
    if (vector == nullptr) return {};
    if (fours) return load_four(vector, first, queries.dim, true);
    Four<float> four;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int dim = frame.padding.source(first + i);
      four.values[i] = dim >= 0 ? vector[dim] : 0;
    }
    return four;
  }

  // Calls body(first position, query, centroid, centre) for this lane's share of a vector.
  template <class Body>
  __device__ void for_fours(const Query& query, const Body& body) const {
#pragma unroll 4
    for (int first = 4 * (threadIdx.x % kPairLanes); first < frame.positions;
         first += 4 * kPairLanes) {
      body(first, padded_four(query.values, first), padded_four(query.centroid, first),
           load_four(frame.centre + first));
    }
  }

  // Returns the squared length of what was stored.
  __device__ float store(int vector, int first, const float (&values)[4]) const {
    const uint32_t front = pack_halves(values[0], values[1]),
                   back = pack_halves(values[2], values[3]);
    workspace.store_word(vector, first / 2, front);
    workspace.store_word(vector, first / 2 + 1, back);
    return add_squares(add_squares(0, front), back);
  }

  // Both return whether the bound holds for the pair. Idle lanes only join the sums.
  __device__ bool prepare_l2(const Query& query, int pair, bool active, float scale,
                             float4& terms) const {
    float squared = 0;
    if (active) {
      for_fours(query, [&](int first, Four<float> own, Four<float> centroid, Four<float> centre) {
        float values[4];
        for (int i = 0; i < 4; ++i) values[i] = ((own[i] - centroid[i]) - centre[i]) * scale;
        squared += store(pair, first, values);
      });
    }
    squared = sum_over_lanes(squared, kPairLanes);
    terms = {squared, quick_sqrt(squared), scale, 1 / scale};
    if (isfinite(squared)) return true;
    for_fours(query,
              [&](int first, auto...) { store(pair, first, {}); });  // NaN would admit every row
    return false;
  }

  __device__ bool prepare_ip(const Query& query, int vector, bool stores, float scale,
                             float4& terms) const {
    float squared = 0, product = 0, magnitude = 0;
    for_fours(query, [&](int, Four<float> own, Four<float> centroid, Four<float> centre) {
      for (int i = 0; i < 4; ++i) {
        squared = fmaf(own[i], own[i], squared);
        product = fmaf(own[i], centroid[i] + centre[i], product);
        magnitude = fmaf(fabsf(own[i]), fabsf(centroid[i]) + fabsf(centre[i]), magnitude);
      }
    });
    squared = sum_over_lanes(squared, kPairLanes);
    magnitude = sum_over_lanes(magnitude, kPairLanes);
    const float shrink = sqrtf(squared) / FloatBound::kQueryLength, unit = shrink / scale;
    const float error = fmaf(magnitude, 0x1p-24f * (frame.positions / 4 + 48), FLT_MIN);
    terms = {sum_over_lanes(product, kPairLanes), error, unit, 0};
    const bool in_range = squared > 1e-32f && unit > 1e-36f && unit < 1e26f;
    if (stores) {
      const float stretch = 1 / shrink;
      for_fours(query, [&](int first, Four<float> own, auto...) {
        float values[4];
        for (int i = 0; i < 4; ++i) values[i] = in_range ? own[i] * stretch : 0;
        store(vector, first, values);
      });
    }
    return in_range && magnitude < 1e37f;
  }
};

__global__ void prepare_pairs_kernel(const __grid_constant__ PairPreparation job) {
  const Workspace& workspace = job.workspace;
  const float scale = job.frame.find_scale();
  if (grid_thread() == 0) *job.frame.scale = scale;
  const int nprobe = static_cast<int>(job.batch.lists.nprobe),
            pairs = static_cast<int>(job.batch.queries) * nprobe;
  const int own = static_cast<int>(grid_thread() / kPairLanes), pair = min(own, pairs - 1),
            index = pair / nprobe;
  const int64_t list = job.batch.lists.probed(pair);
  const bool active = own < pairs && workspace.grouping.takes_part(pair);
  const Query query = job.queries.at(index, max(list, int64_t{0}));
  float4 terms;
  const bool bounded =
      query.metric == Metric::kL2
          ? job.prepare_l2(query, pair, active, scale, terms)
          : job.prepare_ip(query, index, own < pairs && pair == index * nprobe, scale, terms);
  if (!active || threadIdx.x % kPairLanes != 0) return;
  workspace.terms[pair] = terms;
  workspace.grouping.place(pair, list);
  if (!bounded) workspace.candidate_counts[index] = Workspace::kOverflowed;
}

}  // namespace

Frame measure_frame(CudaContext& context, const Sample& sample, const Padding& padding) {
  const int positions = static_cast<int>(padding.steps() * kStepBytes / sizeof(__half));
  float* memory = context.scratch<float>(2 * positions + 1);
  const Frame frame{padding, positions, memory, memory + positions, memory + 2 * positions};
  launch(context, measure_frame_kernel, thread_each(int64_t{positions} * kWarp), sample, frame);
  return frame;
}

void prepare_pairs(CudaContext& context, const Problem& batch, const Workspace& workspace,
                   const FloatQueries& queries, int64_t first_query, const Frame& frame) {
  PairPreparation job{batch, workspace, queries, frame,
                      queries.in_fours() && frame.padding.width == frame.padding.padded_width};
  job.queries.values += first_query * queries.dim;
  const int64_t lanes = batch.queries * batch.lists.nprobe * kPairLanes;
  launch(context, prepare_pairs_kernel, thread_each(lanes), job);
}

}  // namespace torchpq::cuda
