// Many rows, on Hopper. Each round decodes panels, and then a block attends to them for some rows.
#include "kernels/cuda/attention/turns.cuh"
#include "kernels/cuda/search/arena.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kRoundTokens = 8192;
constexpr int64_t kRoundBytes = kScratchLimit / 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// To (parts, chunks, rows) in shared memory. Rows past the last repeat it. Lane 8c + r takes chunk
// c of four, in row r of eight. `are_whole`: each chunk is one aligned load.
template <class S>
__device__ void load_queries(const PqAttention& args, int64_t first_row, int rows, bool are_whole) {
  using T = S::T;
  constexpr int kApart = kThreads / 4, kEach = S::kChunks / 4;
  const int dim = static_cast<int>(args.keys.dim()), first = warp_id() * 8 + lane_id() % 8;
  const auto chunk_of = [](int i) { return i % kEach * 4 + lane_id() / 8; };
  Piece<T, kChunk> chunks[S::kRows / kApart * kEach] = {};
#pragma unroll
  for (int i = 0; i < S::kRows / kApart * kEach; ++i) {
    const int channel = chunk_of(i) * kChunk;
    const T* own = static_cast<const T*>(args.queries.data) + channel +
                   (first_row + min(first + i / kEach * kApart, rows - 1)) * dim;
    if (are_whole) {
      if (channel < dim) chunks[i] = load_piece<kChunk>(own);
    } else {
      for (int j = 0; j < kChunk; ++j) chunks[i].values[j] = channel + j < dim ? own[j] : T(0.f);
    }
  }
#pragma unroll
  for (int i = 0; i < S::kRows / kApart * kEach; ++i) {
    store_chunk(chunks[i],
                dynamic_shared<uint4>() + chunk_of(i) * S::kRows + first + i / kEach * kApart,
                S::kChunks * S::kRows);
  }
  publish_tile();
}

// Calls body(value, place) for each float of a thread's state, and its place among a round's.
template <class S, class Body>
__device__ void for_carried(typename S::State& state, const Body& body) {
  int64_t place = int64_t{blockIdx.x} * kThreads * (sizeof(state) / sizeof(float)) + threadIdx.x;
  const auto next = [&](float& value) { body(value, place), place += kThreads; };
  for (Mass& mass : state.masses) next(mass.top), next(mass.total);
#pragma unroll
  for (float& sum : state.sums) next(sum);
}

#endif

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
    attend_in_panels_kernel(const __grid_constant__ PqAttention args,
                            const __grid_constant__ Round round,
                            const __grid_constant__ Splits splits, float* carried, bool are_whole) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int bands = static_cast<int>(ceil_div<int64_t>(args.rows, S::kRows));
  const int split = blockIdx.x / bands % splits.count(),
            stream = blockIdx.x / bands / splits.count();
  const int64_t before = int64_t{blockIdx.x % bands} * S::kRows;
  const int64_t first_row = (round.first_stream + stream) * args.rows + before;
  const int rows = static_cast<int>(min(args.rows - before, int64_t{S::kRows}));
  const Span span = Span{0, max(round.span(args, stream).count, int64_t{0})}.part(
      split, splits.count(), S::kTile);
  const int tokens = static_cast<int>(span.count);
  const bool is_first = round.done == 0, is_last = round.done + kRoundTokens >= args.tokens;
  if (tokens == 0 && !is_first && !is_last) return;

  const Ring<S> ring(
      round.panels + (int64_t{stream} * round.tiles + span.first / S::kTile) * 2 * S::kSide,
      ceil_div(tokens, S::kTile));
  load_queries<S>(args, first_row, rows, are_whole);
  typename S::State state{{Mass::none(), Mass::none()}};
  if (!is_first) for_carried<S>(state, [&](float& value, int64_t at) { value = carried[at]; });
  __syncthreads();
  if (tokens > 0) Warpgroup<S>(state, args.scale * kLog2E).attend(ring, tokens);
  if (!is_last) return for_carried<S>(state, [&](float value, int64_t at) { carried[at] = value; });
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = 16 * warp_id() % S::kRows + lane_id() / 4 + 8 * h;
    const int channel = warp_id() / 4 * S::kGroupChunks % S::kChunks * kChunk;
    const Mass mass{state.masses[h].top, sum_over_lanes(state.masses[h].total, 4)};
    if (row < rows)
      splits.hand_in<typename S::T>(first_row + row, split, channel, mass, state.sums, h);
  }
#endif
}

template <class S>
void attend(CudaContext& context, const PqAttention& args) {
  using T = S::T;
  const int64_t tokens = std::min<int64_t>(args.tokens, kRoundTokens);
  Round round{nullptr, S::kChunks, S::kTile, static_cast<int>(ceil_div<int64_t>(tokens, S::kTile))};
  const int64_t streams = args.batch * args.heads, bands = ceil_div<int64_t>(args.rows, S::kRows);
  const int64_t stream_chunks = int64_t{round.tiles} * 2 * S::kSide;
  const int64_t band_floats = args.tokens > tokens ? kThreads * sizeof(typename S::State) / 4 : 0;
  const int64_t fitting = kRoundBytes / (16 * stream_chunks + 4 * bands * band_floats);
  const int64_t together = ceil_div(streams, ceil_div(streams, std::max<int64_t>(fitting, 1)));
  const Splits splits(
      context, args,
      attention_splits(tokens, 2 * S::kTile, together * bands, Device::current().processors));
  float* carried = nullptr;
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(round.panels, together * stream_chunks);
    arena.take(carried, together * bands * splits.count() * band_floats);
  });
  const Side<T> keys(context, args, args.keys), values(context, args, args.values);
  const bool are_whole = keys.dim % kChunk == 0 && aligned(args.queries.data, kChunk * sizeof(T));
  for (; round.first_stream < streams; round.first_stream += together) {
    const int64_t count = std::min(together, streams - round.first_stream);
    for (round.done = 0; round.done < args.tokens; round.done += kRoundTokens) {
      tally("in_panels");
      launch(context, decode_panels_kernel<T>,
             {count * round.stretches() * S::kChunks, kDecodingThreads}, args, keys, values, round,
             piece_for(args));
      launch(context, attend_in_panels_kernel<S>,
             {count * bands * splits.count(), kThreads,
              16 * (S::kQueries + S::kStages * 2 * S::kSide)},
             args, round, splits, carried, are_whole);
    }
  }
  splits.merge(context);
}

template <class T, int kWidth, int... kWider>
void attend_at_width(CudaContext& context, const PqAttention& args) {
  if constexpr (sizeof...(kWider) > 0) {
    if (std::max(args.keys.dim(), args.values.dim()) > kWidth)
      return attend_at_width<T, kWider...>(context, args);
  }
  attend<Shape<T, kWidth>>(context, args);
}

// Without wgmma the kernel is empty, and has no signals in shared memory.
bool has_wgmma() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, attend_in_panels_kernel<Shape<__half, 128>>));
  return attributes.sharedSizeBytes > 0;
}

}  // namespace

// With fewer rows or tokens, decoding them where they are used costs less.
bool fits_panels(const PqAttention& args) {
  const bool is_float = args.queries.dtype == Dtype::kFloat32;
  return args.rows > (is_float ? 8 : kGroupRows) &&
         args.rows * args.tokens >= (is_float ? 1 << 8 : 1 << 15) &&
         std::max(args.keys.dim(), args.values.dim()) <= 256 && fits_sides(args) && has_wgmma();
}

void attend_in_panels(CudaContext& context, const PqAttention& args) {
  with_elements(args.queries, [&]<class T>(const T*) {
    if constexpr (kPartsOf<T> > 1)
      attend_at_width<T, 64, 96, 128, 256>(context, args);
    else
      attend_at_width<T, 64, 96, 128, 192, 256>(context, args);
  });
}

}  // namespace torchpq::cuda
