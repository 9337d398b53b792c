// Decodes codes straight into the operands of the tensor cores, 16 tokens at a step:
//
//   logits [16 tokens, 8 columns] += keys [16 tokens, 16 channels]   * queries [16 channels, 8]
//   sums [16 channels, 8 columns] += values [16 channels, 16 tokens] * weights [16 tokens, 8]
//
// Tokens of different turns (piece_table.cuh) hold different channels in one product. So each row
// of queries has four columns, one for each turn, and a token counts only in that of its own. Four
// rows make two products of 8 columns, and eight rows four.
#include "kernels/cuda/attention/piece_table.cuh"
#include "kernels/cuda/attention/spans.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kStep = 16;  // tokens
constexpr int kTurns = 4;
constexpr int kPrefetchTokens = 4 * kStep;
constexpr int kTablesBytes = 2 * kPieceTableBytes;  // the keys', then the values'

// Sums are rescaled only when a weight would pass 2**kHeadroom.
constexpr float kHeadroom = 8;

template <Operands kOperands>
__device__ uint32_t packed(float low, float high) {
  if constexpr (kOperands == Operands::kFloat16) return pack_halves(low, high);
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Of 8 x 8 halves, of which lane 4g + t holds columns 2t and 2t + 1 of row g.
__device__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// One instruction, where exp2f takes four to keep subnormals.
__device__ float flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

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

// One warp's softmax over a span, for kRows rows. Of a product's result, lane 4g + t holds columns
// 2t and 2t + 1. Column c is of row c % kRows, and of turn c / kRows within the product.
template <Operands kOperands, int kDim, int kDsub, int kRows>
class Attender {
  static constexpr int kRowBytes = kDim / kDsub;
  static constexpr int kKeyPieces = kDim / kPieceChannels / 4;  // for each lane
  static constexpr int kValuePieces = kDim / kPieceChannels / 8;
  static constexpr int kTurnsInProduct = 8 / kRows;
  static constexpr int kNextOfRow = kRows / 2;  // lanes this far apart hold the same rows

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
    for (int j = 0; j < kKeyPieces; ++j) queries_[j] = own[j ^ g() / kRows];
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

  __device__ void attend(const PqAttention& args, Span span) {
    if (span.count == 0) return;
    const uint8_t* keys = args.keys.codes + span.first * kRowBytes;
    const uint8_t* values = args.values.codes + span.first * kRowBytes;
    const int count = static_cast<int>(span.count);
    const float scale = args.scale * kLog2E;
    StepCodes next = fetch(keys, values, 0, count - 1);
    for (int done = 0; done < count; done += kStep) {
      const StepCodes codes = next;
      next = fetch(keys, values, done + kStep, count - 1);
      const int ahead = (done + kPrefetchTokens) * kRowBytes + g() * 128;
      if (t() < 2 && g() * 128 < kStep * kRowBytes && ahead < count * kRowBytes) {
        prefetch_to_l2((t() == 0 ? keys : values) + ahead);
      }
      float logits[4];
      score(codes, scale, count - done, logits);
      add_values(codes, weigh(logits));
    }
  }

  __device__ void hand_in(const Splits& splits, int64_t first_row, int rows, int split) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      Mass mass = masses_[c];
      for (int step = kNextOfRow; step < kWarp; step *= 2) {
        mass.total += __shfl_xor_sync(kAllLanes, mass.total, step);
      }
#pragma unroll
      for (int i = 0; i < kValuePieces * kPieceChannels; ++i) {
        const int j = i / kPieceChannels, word = i / 2 % 2, place = i % 2 * 2 + c;
        float sum = sums_[j][word][place];
        if constexpr (kTurnsInProduct == 2) {  // the odd turn's column met piece j at step j ^ 1
          sum += __shfl_xor_sync(kAllLanes, sums_[j ^ 1][word][place], kNextOfRow);
        }
        if (2 * t() + c >= rows) continue;
        splits.hand_in(first_row + 2 * t() + c, split, g() * kValuePieces * kPieceChannels + i,
                       mass, sum);
      }
    }
  }

 private:
  __device__ static int g() { return lane_id() / 4; }
  __device__ static int t() { return lane_id() % 4; }

  // A lane reads the values of tokens 2t and 2t + 1. Half the lanes start with the latter, so that
  // the four values of t read in four different turns.
  __device__ static int first_value() { return 2 * t() + t() / 2; }

  // Tokens past `last` repeat it.
  __device__ static StepCodes fetch(const uint8_t* keys, const uint8_t* values, int first,
                                    int last) {
    const auto row = [&](int token) { return min(first + token, last) * kRowBytes; };
    StepCodes codes;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      codes.keys[i] = KeyRun(keys + t() * KeyRun::kBytes + row(g() + 8 * i));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes.values[i] =
          ValueRun(values + g() * ValueRun::kBytes + row((first_value() ^ i % 2) + i / 2 * 8));
    }
    return codes;
  }

  // Gives -inf past `count` tokens, and in the columns of other turns.
  __device__ void score(const StepCodes& codes, float scale, int count, float (&logits)[4]) const {
    constexpr int kProducts = kTurns / kTurnsInProduct;
    float dots[kProducts][4] = {};
#pragma unroll
    for (int j = 0; j < kKeyPieces; ++j) {
      const uint8_t* table = dynamic_shared<uint8_t>() + word_offset(j / 4 * 16, 0, kDsub);
      const uint2 upper = key_readers_[j % 4](table, codes.keys[0].of_quad(j / 4));
      const uint2 lower = key_readers_[j % 4](table, codes.keys[1].of_quad(j / 4));
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const uint2 query = queries_[j ^ product * kTurnsInProduct];
        mma<kOperands>(dots[product], {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
      }
    }
    const bool is_own_turn = 2 * t() / kRows == g() % kTurnsInProduct;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float dot = dots[0][i];
#pragma unroll
      for (int product = 1; product < kProducts; ++product) {
        if (g() % kTurns / kTurnsInProduct == product) dot = dots[product][i];
      }
      logits[i] = is_own_turn && g() + i / 2 * 8 < count ? dot * scale : -INFINITY;
    }
  }

  // The weights, as the second operand of a product.
  __device__ uint2 weigh(const float (&logits)[4]) {
    const auto best = [&](int c) { return fmaxf(logits[c], logits[c + 2]); };
    if (__any_sync(kAllLanes,
                   best(0) > masses_[0].top + kHeadroom || best(1) > masses_[1].top + kHeadroom)) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float top = fmaxf(masses_[c].top, best(c));
        for (int step = kNextOfRow; step < kWarp; step *= 2) {
          top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
        }
        const float shrink = exp2f(masses_[c].top - top);
        masses_[c] = {top, masses_[c].total * shrink};
#pragma unroll
        for (int i = 0; i < 4 * kValuePieces; ++i) sums_[i / 4][i / 2 % 2][i % 2 * 2 + c] *= shrink;
      }
    }
    float weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = flushed_exp2(logits[i] - masses_[i % 2].top);
      masses_[i % 2].total += weights[i];
    }
    return {transpose_matrix(packed<kOperands>(weights[0], weights[1])),
            transpose_matrix(packed<kOperands>(weights[2], weights[3]))};
  }

  // Which of a lane's two weights, of tokens 2t and 2t + 1, belong in the product for `turn`.
  __device__ static uint32_t weights_in(int turn) {
    if (kValuePieces == kTurns && turn / 2 != t() % 2) return 0;
    return kTurnsInProduct == 2 ? ~0u : 0xffffu << turn % 2 * 16;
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
        for (int turn = 0; turn < kValuePieces; turn += kTurnsInProduct) {
          mma<kOperands>(sums_[j ^ turn][word], values, weights.x & weights_in(turn),
                         weights.y & weights_in(turn));
        }
      }
    }
  }

  uint2 queries_[kKeyPieces];
  PieceReader<kDsub> key_readers_[kTurns];
  PieceReader<kDsub> value_readers_[kValuePieces];
  Mass masses_[2] = {Mass::none(), Mass::none()};
  float sums_[kValuePieces][2][4] = {};
};

// A block serves one head, whose tables it holds.
template <Operands kOperands, int kDim, int kDsub, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_in_fragments_kernel(const __grid_constant__ PqAttention args, const uint4* tables,
                               const __grid_constant__ Splits splits, int blocks_of_head) {
  constexpr int kVectors = kTablesBytes / sizeof(uint4);
  const int64_t head = blockIdx.x / blocks_of_head;
#pragma unroll
  for (int i = 0; i < kVectors; i += kWarps * kWarp) {
    dynamic_shared<uint4>()[i + threadIdx.x] = tables[head * kVectors + i + threadIdx.x];
  }
  __syncthreads();

  const int64_t bands = ceil_div<int64_t>(args.rows, kRows);
  for (int64_t task = warp_id() * blocks_of_head + blockIdx.x % blocks_of_head;
       task < args.batch * bands * splits.count(); task += blocks_of_head * kWarps) {
    const int split = task % splits.count();
    const int64_t sequence = task / splits.count() / bands;
    const int64_t before = task / splits.count() % bands * kRows;
    const int64_t first_row = (sequence * args.heads + head) * args.rows + before;
    const int rows = static_cast<int>(min(args.rows - before, int64_t{kRows}));
    Attender<kOperands, kDim, kDsub, kRows> attender(
        static_cast<const uint2*>(args.queries.data) + first_row * (kDim / kPieceChannels), rows);
    attender.attend(args, splits.span(args, sequence, head, split, kStep));
    attender.hand_in(splits, first_row, rows, split);
  }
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
  const Splits splits(context, args,
                      attention_splits(args.tokens, 2 * kStep, wholes, most_blocks * kWarps));
  const auto blocks = static_cast<int>(std::min(wholes * splits.count(), most_blocks));
  launch(context,
         args.keys.dim() == 64 ? kernel_for<kOperands, 64, kRows>(args.keys.dsub)
                               : kernel_for<kOperands, 128, kRows>(args.keys.dsub),
         {args.heads * blocks, kWarps * kWarp, kTablesBytes}, args,
         reinterpret_cast<const uint4*>(tables), splits, blocks);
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
         args.heads * kTablesBytes <= kScratchLimit / 2 &&
         kTablesBytes <= Device::current().block_shared_bytes;
}

void attend_in_fragments(CudaContext& context, const PqAttention& args) {
  tally("in_fragments");
  args.queries.dtype == Dtype::kFloat16 ? attend<Operands::kFloat16>(context, args)
                                        : attend<Operands::kBfloat16>(context, args);
}

}  // namespace torchpq::cuda
