// A warp takes 32 tokens at a time. Each lane scores one of them, and then sums a few channels of
// the values of all. Codewords come through the L1 cache.
#include "kernels/cuda/attention/sides.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kRows = 4;  // to a warp
constexpr int kChannelsInLane = 4;
constexpr int kSlab = kWarp * kChannelsInLane;  // wider values take several warps
constexpr int kThreads = 128;
constexpr int kWarpsOnProcessor = 32;

template <int kWidth>
__device__ void add_dots(const Side<float>& keys, int64_t head, int64_t token,
                         const float* const (&queries)[kRows], float (&dots)[kRows]) {
#pragma unroll 4
  for (int sub = 0; sub < keys.codes.m; ++sub) {
    const float* codeword = keys.codeword(head, token, sub);
    for (int i = 0; i < keys.dsub; i += kWidth) {
      const auto key = load_piece<kWidth>(codeword + i);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const auto query = load_piece<kWidth>(queries[row] + sub * keys.dsub + i);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) dots[row] = fmaf(query[j], key[j], dots[row]);
      }
    }
  }
}

// Takes the weight of each lane's token into `mass`, and rescales `sums` to its new top.
__device__ float weigh(float logit, Mass& mass, float (&sums)[kChannelsInLane]) {
  const float top = max_over_lanes<kWarp>(fmaxf(mass.top, logit));
  const float shrink = exp2f(mass.top - top), weight = exp2f(logit - top);
  mass = {top, fmaf(mass.total, shrink, weight)};
  for (float& sum : sums) sum *= shrink;
  return weight;
}

// Codewords and queries are read in pieces of kWidth floats.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, 3)
    attend_in_float32_kernel(const __grid_constant__ PqAttention args, const float* all_queries,
                             Side<float> keys, Side<float> values,
                             const __grid_constant__ Splits splits, int64_t tasks) {
  constexpr int kPieces = kChannelsInLane / kWidth;
  keys.codes.open();
  values.codes.open();
  const int dim = static_cast<int>(args.values.dim()), slabs = ceil_div(dim, kSlab);
  const int64_t bands = ceil_div<int64_t>(args.rows, kRows);
  for (int64_t task = grid_thread() / kWarp; task < tasks; task += grid_threads() / kWarp) {
    const int split = task % splits.count();
    const int64_t whole = task / splits.count(), stream = whole / slabs / bands;
    const int64_t first_row = whole / slabs % bands * kRows, head = stream % args.heads;
    const int first_channel = whole % slabs * kSlab + lane_id() * kChannelsInLane;
    const Span span = Span::of(args, stream / args.heads, head).part(split, splits.count(), kWarp);

    // Rows and channels past the end repeat the last, and are not handed in.
    const float* queries[kRows];
    Mass masses[kRows];
    for (int row = 0; row < kRows; ++row) {
      const int64_t own = stream * args.rows + min(first_row + row, args.rows - 1);
      queries[row] = all_queries + own * args.keys.dim();
      masses[row] = Mass::none();
    }
    int subs[kPieces], offsets[kPieces];
    for (int piece = 0; piece < kPieces; ++piece) {
      const int channel = min(first_channel + piece * kWidth, dim - kWidth);
      subs[piece] = channel / values.dsub, offsets[piece] = channel % values.dsub;
    }

    float sums[kRows][kChannelsInLane] = {};
    for (int64_t done = 0; done < span.count; done += kWarp) {
      const int count = static_cast<int>(min(span.count - done, int64_t{kWarp}));
      float weights[kRows] = {};
      add_dots<kWidth>(keys, head, span.first + done + min(lane_id(), count - 1), queries, weights);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float logit = lane_id() < count ? weights[row] * (args.scale * kLog2E) : -INFINITY;
        weights[row] = weigh(logit, masses[row], sums[row]);
      }
#pragma unroll 4
      for (int token = 0; token < count; ++token) {
        Piece<float, kWidth> value[kPieces];
        for (int piece = 0; piece < kPieces; ++piece) {
          value[piece] = load_piece<kWidth>(
              values.codeword(head, span.first + done + token, subs[piece]) + offsets[piece]);
        }
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const float weight = __shfl_sync(kAllLanes, weights[row], token);
          for (int i = 0; i < kChannelsInLane; ++i)
            sums[row][i] = fmaf(weight, value[i / kWidth][i % kWidth], sums[row][i]);
        }
      }
    }

#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Mass mass{masses[row].top, sum_over_lanes(masses[row].total, kWarp)};
#pragma unroll
      for (int i = 0; i < kChannelsInLane; ++i) {
        if (first_row + row >= args.rows || first_channel + i >= dim) continue;
        splits.hand_in(stream * args.rows + first_row + row, split, first_channel + i, mass,
                       sums[row][i]);
      }
    }
  }
}

}  // namespace

void attend_in_float32(CudaContext& context, const PqAttention& args) {
  tally("in_float32");
  const int64_t streams = args.batch * args.heads;
  const float* queries =
      as_elements<float>(context, args.queries, streams * args.rows * args.keys.dim());
  const Side<float> keys(context, args, args.keys), values(context, args, args.values);
  const int64_t wholes =
      streams * ceil_div<int64_t>(args.rows, kRows) * ceil_div<int64_t>(args.values.dim(), kSlab);
  const Splits splits(context, args,
                      attention_splits(args.tokens, kWarp, wholes,
                                       Device::current().processors * kWarpsOnProcessor));
  const int64_t tasks = wholes * splits.count();
  launch(context, piece_for(args) == 4 ? attend_in_float32_kernel<4> : attend_in_float32_kernel<1>,
         {ceil_div<int64_t>(tasks, kThreads / kWarp), kThreads}, args, queries, keys, values,
         splits, tasks);
  splits.merge(context);
}

}  // namespace torchpq::cuda
