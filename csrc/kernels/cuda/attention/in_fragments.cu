// Decodes codes straight into the operands of the tensor cores, 16 tokens at a step:
//
//   logits [16, 8 tokens]  += queries [16, 16 channels]        * keys [16 channels, 8 tokens]
//   sums [16 channels, 8]  += values [16 channels, 16 tokens]  * weights [16 tokens, 8]
//
// Tokens of different turns (piece_table.cuh) hold different channels in one product. So each row
// of queries appears four times, once for each turn, and a token counts only in its own. Four rows
// fill the 16 of one product, and eight rows take two.
#include <cuda_pipeline.h>

#include "kernels/cuda/attention/piece_table.cuh"
#include "kernels/cuda/attention/teams.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kStep = 16;  // tokens
constexpr int kTurns = 4;
constexpr int kMostRows = 32;  // more repay decoding into shared memory once
constexpr int kPrefetchTokens = 4 * kStep;
constexpr int kTablesBytes = 2 * kPieceTableBytes;  // the keys', then the values'

// A thread for each word of each table.
template <Operands kOperands>
__global__ void lay_out_tables_kernel(const __grid_constant__ PqAttention args, uint8_t* tables) {
  const int word = threadIdx.x % 2, column = threadIdx.x / 2 % kColumns;
  const int code = grid_thread() / (2 * kColumns) % kCodes;
  const int64_t table = grid_thread() / (2 * kColumns * kCodes);
  const CodedTokens& side = table % 2 == 0 ? args.keys : args.values;
  const int dsub = static_cast<int>(side.dsub), pieces = side.dim() / kPieceChannels;
  const int piece = table % 2 == 0 ? key_piece_in(column, pieces) : value_piece_in(column, pieces);
  const int channel = piece * kPieceChannels + 2 * word;
  const int64_t from =
      table / 2 * side.codebook_size() + (channel / dsub * kCodes + code) * dsub + channel % dsub;
  uint8_t* row = tables + table * kPieceTableBytes + code * (kPieceTableBytes / kCodes);
  *reinterpret_cast<uint32_t*>(row + word_offset(column, word, dsub)) =
      packed<kOperands>(load_float(side.codebooks, from), load_float(side.codebooks, from + 1));
}

// One warp's softmax over a span, for kRows rows. Lane 4g + t weighs tokens 2t and 2t + 1 of each
// eight, for row g % kRows. With four rows, lanes g and g + 4 take one of those tokens each.
template <Operands kOperands, int kDim, int kDsub, int kRows>
class Attender {
  static constexpr int kRowBytes = kDim / kDsub;
  static constexpr int kKeyPieces = kDim / kPieceChannels / 4;  // for each lane
  static constexpr int kValuePieces = kDim / kPieceChannels / 8;
  static constexpr int kOwnTokens = kRows / 4;  // of each eight
  static constexpr int kLogits = 2 * kOwnTokens;

  using KeyRun = CodeRun<kKeyPieces, kDsub>;
  using ValueRun = CodeRun<kValuePieces, kDsub>;

  struct StepCodes {
    KeyRun keys[2];      // of tokens g and g + 8
    ValueRun values[4];  // of tokens first_value(), its neighbour, and those 8 further on
  };

 public:
  // `queries` is the first of `rows` rows. If there are fewer than kRows, the last repeats.
  __device__ Attender(const uint2* queries, int rows) {
    const uint2* own = queries + (min(g() % kRows, rows - 1) * 4 + t()) * kKeyPieces;
#pragma unroll
    for (int i = 0; i < kKeyPieces / 2; ++i) {
      const int j = (i / 2 * 4 + i % 2) ^ g() / kRows;
      queries_[i] = {settled(own[j].x), settled(own[j ^ 2].x), settled(own[j].y),
                     settled(own[j ^ 2].y)};
    }
#pragma unroll
    for (int j = 0; j < kTurns; ++j) {
      const int piece = j ^ g() % kTurns;
      key_readers_[j] = {piece, (kDim == 64 ? g() / 4 * 16 : 0) + 4 * t() + piece};
    }
#pragma unroll
    for (int j = 0; j < kValuePieces; ++j) {
      const int piece = j ^ first_value() % kValuePieces, column = kValuePieces * g() + piece;
      value_readers_[j] = {piece, kDim == 64 && t() % 2 == 1 ? 16 + (column ^ 8) : column};
    }
  }

  __device__ static void prefetch(const PqAttention& args, Span span) {
    if (2 * lane_id() >= min(span.count, int64_t{kPrefetchTokens})) return;
    for (const uint8_t* codes : {args.keys.codes, args.values.codes})
      prefetch_to_l2(codes + (span.first + 2 * lane_id()) * kRowBytes);
  }

  __device__ void attend(const PqAttention& args, Span span) {
    if (span.count == 0) return;
    const uint8_t* keys = args.keys.codes + span.first * kRowBytes + t() * KeyRun::kBytes;
    const uint8_t* values = args.values.codes + span.first * kRowBytes + g() * ValueRun::kBytes;
    const auto count = static_cast<uint32_t>(span.count);
    StepCodes next = fetch(keys, values, 0, count - 1);
    for (uint32_t done = 0; done < count; done += kStep) {
      const StepCodes codes = next;
      next = fetch(keys, values, done + kStep, count - 1);
      const uint32_t ahead = min(done + kPrefetchTokens + 2 * g(), count - 1) * kRowBytes;
      prefetch_to_l2(t() % 2 == 0 ? keys + ahead : values + ahead);
      float logits[kLogits];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        score(codes.keys[half], args.scale * kLog2E, static_cast<int>(count - done) - 8 * half,
              logits + half * kOwnTokens);
      }
      add_values(codes, weigh(logits));
    }
  }

  // Of the sums, a lane holds columns 2t and 2t + 1. Column c is what lanes 4c to 4c + 3 weighed.
  __device__ void store(WarpResult<kRows, kDim>& result) const {
    const float total = over_row(mass_.total, [](float a, float b) { return a + b; });
    if (g() < kRows && t() == 0) result.masses[g()] = {mass_.top, total};
#pragma unroll
    for (int c = 0; c < 2; ++c) {
#pragma unroll
      for (int j = 0; j < kValuePieces; ++j) {
        Four<float> piece;
#pragma unroll
        for (int i = 0; i < kPieceChannels; ++i) {
          const int word = i / 2, place = i % 2 * 2 + c;
          piece.values[i] = sums_[j][word][place];
          if constexpr (kRows == 4) {  // the odd tokens' column met piece j at step j ^ 1
            piece.values[i] += __shfl_xor_sync(kAllLanes, sums_[j ^ 1][word][place], 2);
          }
        }
        if (2 * t() + c < kRows)
          reinterpret_cast<Four<float>*>(result.sums[2 * t() + c])[g() * kValuePieces + j] = piece;
      }
    }
  }

 private:
  __device__ static int g() { return lane_id() / 4; }
  __device__ static int t() { return lane_id() % 4; }

  // A lane reads the values of tokens 2t and 2t + 1. Half the lanes start with the latter, so that
  // the four values of t read in four different turns.
  __device__ static int first_value() { return 2 * t() + t() / 2; }

  __device__ static float of_column(float value, int c) {
    return __shfl_sync(kAllLanes, value, 4 * (2 * t() + c));
  }

  template <class Combine>
  __device__ static float over_row(float value, const Combine& combine) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 2));
    return kRows == 4 ? combine(value, __shfl_xor_sync(kAllLanes, value, 16)) : value;
  }

  // Tokens past `last` repeat it.
  __device__ static StepCodes fetch(const uint8_t* keys, const uint8_t* values, uint32_t first,
                                    uint32_t last) {
    const auto row = [&](uint32_t token) { return uint64_t{min(first + token, last)} * kRowBytes; };
    StepCodes codes;
#pragma unroll
    for (int i = 0; i < 2; ++i) codes.keys[i] = KeyRun(keys + row(g() + 8 * i));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes.values[i] = ValueRun(values + row((first_value() ^ i % 2) + i / 2 * 8));
    }
    return codes;
  }

  // This lane's logits among eight tokens, with -inf past `count` of them.
  //
  // The upper 8 rows of a product serve turns 0 and 1, and the lower 8 turns 2 and 3. Steps j and
  // j ^ 2 share an operand, so in the latter's sums the halves change places.
  __device__ void score(KeyRun codes, float scale, int count, float* logits) const {
    float dots[kOwnTokens][2][4] = {};
#pragma unroll
    for (int j = 0; j < kKeyPieces; ++j) {
      const uint8_t* table = dynamic_shared<uint8_t>() + word_offset(j / 4 * 16, 0, kDsub);
      const uint2 key = key_readers_[j % 4](table, codes.of_quad(j / 4));
#pragma unroll
      for (int own = 0; own < kOwnTokens; ++own) {
        mma<kOperands>(dots[own][j / 2 % 2], queries_[(j / 4 * 2 + j % 2) ^ own], key.x, key.y);
      }
    }
#pragma unroll
    for (int own = 0; own < kOwnTokens; ++own) {
      const auto of_token = [&](int odd) {
        const float early = dots[own][0][odd] + dots[own][1][2 + odd];
        const float late = dots[own][0][2 + odd] + dots[own][1][odd];
        return t() % 2 == 0 ? early : late;
      };
      const int odd = own + g() / kRows;
      const float dot = odd == 0 ? of_token(0) : of_token(1);
      logits[own] = 2 * t() + odd < count ? dot * scale : -INFINITY;
    }
  }

  // The weights, as the second operand of a product. With four rows each fills its whole word.
  __device__ uint2 weigh(const float (&logits)[kLogits]) {
    float best = logits[0];
#pragma unroll
    for (int i = 1; i < kLogits; ++i) best = fmaxf(best, logits[i]);
    if (__any_sync(kAllLanes, best > mass_.top + kHeadroom)) {
      const float top =
          over_row(fmaxf(mass_.top, best), [](float a, float b) { return fmaxf(a, b); });
      const float shrink = flushed_exp2(mass_.top - top);
      mass_ = {top, mass_.total * shrink};
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float own = of_column(shrink, c);
#pragma unroll
        for (int i = 0; i < 4 * kValuePieces; ++i) sums_[i / 4][i / 2 % 2][i % 2 * 2 + c] *= own;
      }
    }
    float weights[kLogits];
#pragma unroll
    for (int i = 0; i < kLogits; ++i)
      mass_.total += weights[i] = flushed_exp2(logits[i] - mass_.top);
    return {packed<kOperands>(weights[0], weights[kOwnTokens - 1]),
            packed<kOperands>(weights[kOwnTokens], weights[kLogits - 1])};
  }

  // Which of a word's two weights, of tokens 2t and 2t + 1, belongs in the product for `turn`.
  __device__ static uint32_t weights_in(int turn) {
    if (kValuePieces == kTurns && turn / 2 != t() % 2) return 0;
    return 0xffffu << (turn % 2 + g() / kRows) * 16;
  }

  __device__ void add_values(const StepCodes& codes, uint2 weights) {
    const uint8_t* table = dynamic_shared<uint8_t>() + kPieceTableBytes;
    // A product wants one channel of two tokens in a word, with the even token's first.
    const uint32_t low_channels = t() / 2 == 0 ? 0x5410 : 0x1054;
    const uint32_t high_channels = low_channels + 0x2222;
#pragma unroll
    for (int j = 0; j < kValuePieces; ++j) {
      uint2 pieces[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] = value_readers_[j ^ i % 2](table, codes.values[i].of_quad(0));
      }
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const auto join = [&](int i, uint32_t channels) {
          return word == 0 ? __byte_perm(pieces[i].x, pieces[i + 1].x, channels)
                           : __byte_perm(pieces[i].y, pieces[i + 1].y, channels);
        };
        const uint4 values{join(0, low_channels), join(0, high_channels), join(2, low_channels),
                           join(2, high_channels)};
#pragma unroll
        for (int turn = 0; turn < kValuePieces; turn += 2 / kOwnTokens) {
          mma<kOperands>(sums_[j ^ turn][word], values, weights.x & weights_in(turn),
                         weights.y & weights_in(turn));
        }
      }
    }
  }

  uint4 queries_[kKeyPieces / 2];
  PieceReader<kDsub> key_readers_[kTurns];
  PieceReader<kDsub> value_readers_[kValuePieces];
  Mass mass_ = Mass::none();
  float sums_[kValuePieces][2][4] = {};
};

// A block serves one head, whose tables it holds. Its teams have a split each.
template <Operands kOperands, int kDim, int kDsub, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_in_fragments_kernel(const __grid_constant__ PqAttention args, const uint4* tables,
                               const __grid_constant__ Splits splits, int team,
                               int blocks_of_head) {
  using Result = WarpResult<kRows, kDim>;
  constexpr int kVectors = kTablesBytes / sizeof(uint4);
  const int64_t head = blockIdx.x / blocks_of_head;
#pragma unroll
  for (int i = threadIdx.x; i < kVectors; i += kWarps * kWarp)
    __pipeline_memcpy_async(dynamic_shared<uint4>() + i, tables + head * kVectors + i, 16);
  __pipeline_commit();

  const auto bands = static_cast<uint32_t>(ceil_div<int64_t>(args.rows, kRows));
  const uint32_t task = shift_down(warp_id(), team) * blocks_of_head + blockIdx.x % blocks_of_head;
  const uint32_t whole = task / splits.count();
  const int split = task % splits.count();
  const bool has_task = whole / bands < args.batch;
  const int64_t sequence = has_task ? whole / bands : 0, before = int64_t{whole % bands} * kRows;
  const int64_t first_row = (sequence * args.heads + head) * args.rows + before;
  const int rows = static_cast<int>(min(args.rows - before, int64_t{kRows}));
  const Span span = has_task ? Span::of(args, sequence, head)
                                   .part(split, splits.count(), kStep)
                                   .part(warp_id() & (team - 1), team, kStep)
                             : Span{};
  Attender<kOperands, kDim, kDsub, kRows> attender(
      static_cast<const uint2*>(args.queries.data) + first_row * (kDim / kPieceChannels), rows);
  attender.prefetch(args, span);
  __pipeline_wait_prior(0);
  __syncthreads();

  attender.attend(args, span);
  __syncthreads();
  attender.store(Result::of_warp(warp_id()));
  __syncthreads();
  if (has_task) Result::hand_in(splits, {first_row, rows, 0, kDim, split}, team, team * kWarp);
}

// The largest that leaves few of the warps idle.
int team_for(int64_t warps) {
  int team = kWarps;
  while (10 * (warps % team) > warps) team /= 2;
  return team;
}

template <Operands kOperands, int kDim, int kRows>
auto kernel_for(int64_t dsub) {
  return dsub == 2   ? attend_in_fragments_kernel<kOperands, kDim, 2, kRows>
         : dsub == 4 ? attend_in_fragments_kernel<kOperands, kDim, 4, kRows>
                     : attend_in_fragments_kernel<kOperands, kDim, 8, kRows>;
}

template <Operands kOperands, int kRows>
void attend(CudaContext& context, const PqAttention& args) {
  uint8_t* tables = context.scratch<uint8_t>(args.heads * kTablesBytes);
  launch(context, lay_out_tables_kernel<kOperands>, thread_each(args.heads * kTablesBytes / 4),
         args, tables);

  const int64_t wholes = args.batch * ceil_div<int64_t>(args.rows, kRows);
  const int64_t most_blocks = std::max<int64_t>(Device::current().processors / args.heads, 1);
  const int64_t warps = attention_splits(args.tokens, 2 * kStep, wholes, most_blocks * kWarps);
  const int team = team_for(warps);
  const Splits splits(context, args, warps / team);
  tally("teams", team > 1);
  const int64_t tasks = wholes * splits.count();  // one for each team, spread over all processors
  const auto blocks = static_cast<int>(
      std::max(std::min(tasks, most_blocks), ceil_div<int64_t>(tasks, kWarps / team)));
  launch(context,
         args.keys.dim() == 64 ? kernel_for<kOperands, 64, kRows>(args.keys.dsub)
                               : kernel_for<kOperands, 128, kRows>(args.keys.dsub),
         {args.heads * blocks, kWarps * kWarp, kTablesBytes}, args,
         reinterpret_cast<const uint4*>(tables), splits, team, blocks);
  splits.merge(context);
}

template <Operands kOperands>
void attend(CudaContext& context, const PqAttention& args) {
  args.rows <= 4 ? attend<kOperands, 4>(context, args) : attend<kOperands, 8>(context, args);
}

}  // namespace

bool fits_fragments(const PqAttention& args) {
  const int64_t dim = args.keys.dim(), dsub = args.keys.dsub;
  const auto fits = [&](const CodedTokens& side) {
    return side.dim() == dim && side.dsub == dsub && side.format.bits == 8 &&
           aligned(side.codes, sizeof(uint4));
  };
  return (dim == 64 || dim == 128) && (dsub == 2 || dsub == 4 || dsub == 8) && fits(args.keys) &&
         fits(args.values) && args.queries.dtype != Dtype::kFloat32 &&
         aligned(args.queries.data, sizeof(uint2)) &&
         args.tokens * args.keys.format.m < 1 << 30 &&  // offsets within a span are ints
         args.rows <= kMostRows && args.batch * args.heads < 1 << 26 &&
         args.heads * kTablesBytes <= kScratchLimit / 2 &&
         kTablesBytes <= Device::current().block_shared_bytes;
}

void attend_in_fragments(CudaContext& context, const PqAttention& args) {
  tally("in_fragments");
  args.queries.dtype == Dtype::kFloat16 ? attend<Operands::kFloat16>(context, args)
                                        : attend<Operands::kBfloat16>(context, args);
}

}  // namespace torchpq::cuda
