// Half-precision queries of any shape. A block decodes a tile of tokens into shared memory, with
// codewords that come through the caches. Each warp multiplies a band of 16 rows with it, 16 tokens
// at a step. Where there are fewer bands than warps, a team shares the steps.
#include "kernels/cuda/attention/sides.cuh"
#include "kernels/cuda/attention/teams.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarps = 8, kResidentBlocks = 2;
constexpr int kBand = 16, kStep = 16, kTile = 64;  // rows; tokens; tokens
constexpr int kSlab = 128;                         // wider values take several blocks

using Result = WarpResult<kBand, kSlab>;

// Chunks from one row of shared memory to the next. It is odd, for the banks.
constexpr int stride_for(int64_t channels) {
  return static_cast<int>(round_up<int64_t>(channels, 2 * kChunk) / kChunk + 1);
}

// By the whole block, a lane for each token. Those past the span's end repeat its last.
template <int kPiece, class T>
__device__ void decode_tile(const Side<T>& side, int64_t head, Span span, int first_channel,
                            int channels, uint4* tile) {
  constexpr int kTogether = kPiece, kApart = kWarps * kWarp / kTile;
  const T* codebook = side.codebook_of(head);
  const int own = threadIdx.x % kTile, stride = stride_for(channels);
  const int64_t token = span.first + min(int64_t{own}, span.count - 1);
  if (own + kTile < span.count)
    prefetch_to_l2(side.codes.data + (token + kTile) * side.codes.bytes);
#pragma unroll 1
  for (int first = uniform(threadIdx.x / kTile); first < stride - 1; first += kTogether * kApart) {
    uint4 chunks[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      chunks[i] = as_words(side.template decode<kPiece>(
          codebook, token, first_channel + (first + i * kApart) * kChunk));
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kApart < stride - 1) tile[own * stride + first + i * kApart] = chunks[i];
    }
  }
}

// One warp's softmax. Lane 4g + t has rows g and g + 8.
template <Operands kOperands>
class Band {
 public:
  // Each is a row of shared memory: the band's first, or the step's first token.
  __device__ void attend(const uint4* queries, const uint4* keys, int key_stride,
                         const uint4* values, int value_stride, int tokens, float scale) {
    const int lane = lane_id();
    queries += lane % 16 * key_stride + lane / 16;
    keys += (lane / 16 * 8 + lane % 8) * key_stride + lane / 8 % 2;
    values += lane % 16 * value_stride + lane / 16;
    float logits[8] = {};
#pragma unroll 2
    for (int chunk = 0; chunk < key_stride - 1; chunk += 2) {
      const uint4 rows = load_matrices(shared_address(queries + chunk)),
                  key = load_matrices(shared_address(keys + chunk));
      mma<kOperands>(logits, rows, key.x, key.y);
      mma<kOperands>(logits + 4, rows, key.z, key.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      logits[i] = i / 4 * 8 + 2 * (lane % 4) + i % 2 < tokens ? logits[i] * scale : -INFINITY;
    const uint2 upper = weigh(logits, 0), lower = weigh(logits, 1);
    const uint4 weights{upper.x, lower.x, upper.y, lower.y};
#pragma unroll
    for (int chunk = 0; chunk < kSlab / kChunk; chunk += 2) {
      if (chunk >= value_stride - 1) break;
      const uint4 value = load_transposed_matrices(shared_address(values + chunk));
      mma<kOperands>(sums_[chunk], weights, value.x, value.y);
      mma<kOperands>(sums_[chunk + 1], weights, value.z, value.w);
    }
  }

  __device__ void store(Result& result) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane_id() / 4 + 8 * h, t = lane_id() % 4;
      const float total = sum_over_lanes(masses_[h].total, 4);
      if (t == 0) result.masses[row] = {masses_[h].top, total};
#pragma unroll
      for (int chunk = 0; chunk < kSlab / kChunk; ++chunk) {
        *reinterpret_cast<float2*>(&result.sums[row][chunk * kChunk + 2 * t]) = {
            sums_[chunk][2 * h], sums_[chunk][2 * h + 1]};
      }
    }
  }

 private:
  // The weights of the lane's `h`-th row, as its two words of an operand.
  __device__ uint2 weigh(const float (&logits)[8], int h) {
    float own[] = {logits[2 * h], logits[2 * h + 1], logits[4 + 2 * h], logits[5 + 2 * h]};
    Mass& mass = masses_[h];
    const float best = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
    if (__any_sync(kAllLanes, best > mass.top + kHeadroom)) {
      const float top = max_over_lanes<4>(fmaxf(mass.top, best));
      const float shrink = flushed_exp2(mass.top - top);
      mass = {top, mass.total * shrink};
#pragma unroll
      for (float (&sums)[4] : sums_) sums[2 * h] *= shrink, sums[2 * h + 1] *= shrink;
    }
    for (float& weight : own) mass.total += weight = flushed_exp2(weight - mass.top);
    return {packed<kOperands>(own[0], own[1]), packed<kOperands>(own[2], own[3])};
  }

  Mass masses_[2] = {Mass::none(), Mass::none()};
  float sums_[kSlab / kChunk][4] = {};
};

struct Tiling {
  int bands;  // in a block, a power of two
  int piece;  // channels to a gather

  constexpr int rows() const { return bands * kBand; }
  constexpr int team() const { return std::min(kWarps / bands, kTile / kStep); }

  // The queries, the keys and the values; or the results.
  int64_t shared_bytes(const PqAttention& args) const {
    const int64_t chunks =
        int64_t{stride_for(args.keys.dim())} * (rows() + kTile) + stride_for(kSlab) * kTile;
    return std::max(chunks * sizeof(uint4), (kWarps - kWarps / bands + team()) * sizeof(Result));
  }
};

// Rows past the last repeat it.
__device__ void load_queries(const PqAttention& args, int64_t first_row, int rows, int height) {
  const int dim = static_cast<int>(args.keys.dim()), width = stride_for(dim) * kChunk;
  for (int row = warp_id(); row < height; row += kWarps) {
    const uint16_t* own =
        static_cast<const uint16_t*>(args.queries.data) + (first_row + min(row, rows - 1)) * dim;
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp)
      dynamic_shared<uint16_t>()[row * width + i] = i < dim ? own[i] : 0;
  }
}

// Blocks go head by head, so that those that run together share their codebooks.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks)
    attend_in_tiles_kernel(const __grid_constant__ PqAttention args, Side<T> keys, Side<T> values,
                           const __grid_constant__ Splits splits, Tiling tiling) {
  uint32_t task = blockIdx.x;
  const auto take = [&](int64_t count) {
    const uint32_t own = task % static_cast<uint32_t>(count);
    task /= static_cast<uint32_t>(count);
    return own;
  };
  const int first_channel = take(ceil_div(values.dim, kSlab)) * kSlab;
  const int64_t before = take(ceil_div<int64_t>(args.rows, tiling.rows())) * int64_t{tiling.rows()};
  const int split = take(splits.count());
  const int64_t sequence = take(args.batch), head = task;
  const int64_t first_row = (sequence * args.heads + head) * args.rows + before;
  const int rows = static_cast<int>(min(args.rows - before, int64_t{tiling.rows()}));
  const int channels = min(values.dim - first_channel, kSlab);
  const int key_stride = stride_for(keys.dim), value_stride = stride_for(channels);
  uint4* key_tile = dynamic_shared<uint4>() + tiling.rows() * key_stride;
  uint4* value_tile = key_tile + kTile * key_stride;
  keys.codes.open(), values.codes.open();
  load_queries(args, first_row, rows, tiling.rows());

  const int warps_of_band = kWarps / tiling.bands;
  const int own_first = warp_id() / warps_of_band * kBand, member = warp_id() % warps_of_band;
  const bool multiplies = member < tiling.team() && own_first < rows;
  Band<kOperandsOf<T>> band;
  for (Span span = Span::of(args, sequence, head).part(split, splits.count(), kTile);
       span.count > 0; span = {span.first + kTile, span.count - kTile}) {
    with_size<1, 2, 4>(tiling.piece, [&](auto piece) {
      decode_tile<piece>(keys, head, span, 0, keys.dim, key_tile);
      decode_tile<piece>(values, head, span, first_channel, channels, value_tile);
    });
    __syncthreads();
    const int tokens = multiplies ? static_cast<int>(min(span.count, int64_t{kTile})) : 0;
#pragma unroll 1
    for (int first = member * kStep; first < tokens; first += tiling.team() * kStep) {
      band.attend(dynamic_shared<uint4>() + own_first * key_stride, key_tile + first * key_stride,
                  key_stride, value_tile + first * value_stride, value_stride, tokens - first,
                  args.scale * kLog2E);
    }
    __syncthreads();
  }
  __syncthreads();  // An empty span has met none since the queries were written.
  if (multiplies) band.store(Result::of_warp(warp_id()));
  __syncthreads();
  Result::hand_in(
      splits, {first_row + own_first, min(rows - own_first, kBand), first_channel, channels, split},
      tiling.team(), warps_of_band * kWarp);
}

// As many bands as there are, or as fit. None if the keys are too wide.
Tiling tiling_for(const PqAttention& args) {
  Tiling tiling{power_of_two(ceil_div<int64_t>(args.rows, kBand), 1, kWarps), piece_for(args)};
  const int room = Device::current().block_shared_bytes;
  while (tiling.bands > 0 && tiling.shared_bytes(args) > room) tiling.bands /= 2;
  return tiling;
}

int64_t count_wholes(const PqAttention& args, const Tiling& tiling) {
  return args.batch * args.heads * ceil_div<int64_t>(args.rows, tiling.rows()) *
         ceil_div<int64_t>(args.values.dim(), kSlab);
}

template <class T>
void attend(CudaContext& context, const PqAttention& args) {
  const Tiling tiling = tiling_for(args);
  const int64_t wholes = count_wholes(args, tiling);
  const Splits splits(
      context, args,
      attention_splits(args.tokens, kTile, wholes, Device::current().processors * kResidentBlocks));
  launch(context, attend_in_tiles_kernel<T>,
         {wholes * splits.count(), kWarps * kWarp, tiling.shared_bytes(args)}, args,
         Side<T>(context, args, args.keys), Side<T>(context, args, args.values), splits, tiling);
  splits.merge(context);
}

}  // namespace

bool fits_tiles(const PqAttention& args) {
  if (args.queries.dtype == Dtype::kFloat32 || !fits_sides(args)) return false;
  const Tiling tiling = tiling_for(args);
  return tiling.bands > 0 && count_wholes(args, tiling) <= INT32_MAX;
}

void attend_in_tiles(CudaContext& context, const PqAttention& args) {
  tally("in_tiles");
  args.queries.dtype == Dtype::kFloat16 ? attend<__half>(context, args)
                                        : attend<__nv_bfloat16>(context, args);
}

}  // namespace torchpq::cuda
