// A warp owns a slab of channels, each in one lane, and takes its winners in order. So no two lanes
// add to one sum at a time, and there are no atomics.
#include "kernels/cuda/codes.cuh"
#include "kernels/gradients.h"

namespace torchpq {
namespace cuda {
namespace {

using Kind = Winners::Kind;

constexpr int kCodesInTable = 256;  // larger codebooks take a pass for each so many
constexpr int kTableWarps = 3;      // that share a table; more would leave each too few registers

// What a lane reads of each winner.
struct Channel {
  int index;
  int sub;
  int offset;  // within a codeword
};

struct Reader {
  Winners winners;
  Codes codes;
  const Slope* cosine_slopes;

  // Lanes past the end repeat the last channel.
  __device__ Channel channel(int wanted) const {
    const int index = min(wanted, static_cast<int>(winners.dim) - 1);
    const int dsub = winners.kind == Kind::kProductCodes ? winners.codebook.dsub : 1;
    return {index, index / dsub, index % dsub};
  }

  __device__ Slope slope(int64_t winner) const {
    if (winners.metric == Metric::kCosine) return cosine_slopes[winner];
    return Slope::of_plain(winners.metric, winners.worth(winner));
  }

  template <int kWidth = 1>
  __device__ Piece<float, kWidth> centroid(int64_t list, Channel channel) const {
    if (winners.centroids == nullptr) return {};
    return load_piece<kWidth>(winners.centroids + list * winners.dim + channel.index);
  }

  template <int kWidth = 1>
  __device__ Piece<float, kWidth> codeword(uint32_t code, Channel channel) const {
    const Codebook& book = winners.codebook;
    return load_piece<kWidth>(book.data + (channel.sub * book.ksub + code) * book.dsub +
                              channel.offset);
  }

  // Calls body(values), where values(winner, channel) are kWidth channels of a whole winner. Only
  // product codes have a width above 1.
  template <int kWidth, class Body>
  __device__ void with_values(const Body& body) const {
    const auto placed = [&](const auto& row_values) {
      body([&](int64_t winner, Channel channel) {
        auto values = centroid<kWidth>(winners.list(winner), channel);
        const Piece<float, kWidth> row{row_values(winner, channel)};
        for (int i = 0; i < kWidth; ++i) values.values[i] += row[i];
        return values;
      });
    };
    if (kWidth > 1 || winners.kind == Kind::kProductCodes) {
      placed([&](int64_t winner, Channel it) {
        return codeword<kWidth>(codes.at(winner, it.sub), it);
      });
    } else if (winners.kind == Kind::kScalarCodes) {
      placed([&](int64_t winner, Channel it) {
        const int sign = 1 << (codes.bits - 1), code = codes.at(winner, it.index);
        return __fmul_rn((code ^ sign) - sign, winners.scale(winner));
      });
    } else {
      placed([&](int64_t winner, Channel it) {
        return __fmul_rn(load_float(winners.rows, winner * winners.dim + it.index),
                         winners.scale(winner));
      });
    }
  }
};

// A warp for each winner.
__global__ void cosine_slopes_kernel(Reader reader, Slope* slopes) {
  const Winners& winners = reader.winners;
  reader.codes.open();
  for (int64_t winner = grid_thread() / kWarp; winner < winners.size();
       winner += grid_threads() / kWarp) {
    const int64_t query = winner / winners.k * winners.dim;
    float product = 0, square = 0;
    reader.with_values<1>([&](const auto& values_of) {
#pragma unroll 4
      for (int index = lane_id(); index < winners.dim; index += kWarp) {
        const float own = values_of(winner, reader.channel(index))[0];
        product = fmaf(own, load_float(winners.queries, query + index), product);
        square = fmaf(own, own, square);
      }
    });
    product = sum_over_lanes(product, kWarp), square = sum_over_lanes(square, kWarp);
    if (lane_id() == 0)
      slopes[winner] = Slope::of_cosine(winners.worth(winner), product, sqrtf(square));
  }
}

// A block for each slab of each query. Its warps take the winners in turn.
template <int kWidth>
__global__ void query_gradients_kernel(Reader reader, float* gradients, int slabs) {
  using Values = Piece<float, kWidth>;
  const Winners& winners = reader.winners;
  const int warps = blockDim.x / kWarp;
  Values* of_thread = dynamic_shared<Values>();
  reader.codes.open();
  for (int64_t task = blockIdx.x; task < slabs * winners.count; task += gridDim.x) {
    const int64_t query = task % winners.count;  // so that neighbours share a slab of the codebook
    const int64_t wanted = (task / winners.count * kWarp + lane_id()) * kWidth;
    const Channel channel = reader.channel(min(wanted, winners.dim - kWidth));
    const int64_t first = query * winners.dim + channel.index;
    Values own, sums{};
    for (int i = 0; i < kWidth; ++i) own.values[i] = load_float(winners.queries, first + i);
    reader.with_values<kWidth>([&](const auto& values_of) {
#pragma unroll 4
      for (int64_t winner = query * winners.k + warp_id(); winner < (query + 1) * winners.k;
           winner += warps) {
        const Slope slope = reader.slope(winner);
        const Values values = values_of(winner, channel);
        for (int i = 0; i < kWidth; ++i) {
          const float term = slope.by_query(winners.metric, own[i], values[i]);
          sums.values[i] += slope.first == 0 ? 0 : term;
        }
      }
    });
    __syncthreads();
    of_thread[threadIdx.x] = sums;
    __syncthreads();
    if (warp_id() > 0 || wanted >= winners.dim) continue;
    for (int i = 0; i < kWidth; ++i) {
      float sum = sums[i];
      for (int warp = 1; warp < warps; ++warp) sum += of_thread[warp * kWarp + lane_id()][i];
      gradients[first + i] = sum;
    }
  }
}

// The winners are cut into shares, each with a table of sums (ksub, dim) to itself.
struct Shares {
  float* sums;
  int count;
  int64_t winners;  // in each
  int slabs;
  int codes;  // in a pass
};

// Each warp reads up to 32 winners before `end`, with all their loads in flight at once. The warps
// then add them to `table` (codes, 32) in turn.
template <bool kReadsWinners, class T>
__device__ void add_winners(const Reader& reader, const T* queries, int64_t first, int64_t end,
                            Channel channel, uint32_t first_code, int codes, float* table) {
  const Winners& winners = reader.winners;
  const int count = min(end - first, int64_t{kWarp});
  first = min(first, end - 1);
  const auto winner_at = [&](int i) { return first + min(i, max(count - 1, 0)); };
  // Lane i learns of winner i what all lanes need.
  const Slope own_slope = lane_id() < count ? reader.slope(first + lane_id()) : Slope{};
  const int own_query = static_cast<int>(winner_at(lane_id()) / winners.k - first / winners.k);
  const int64_t own_list = kReadsWinners ? winners.list(winner_at(lane_id())) : 0;
  queries += first / winners.k * winners.dim + channel.index;

  uint32_t found[kWarp];
  float terms[kWarp];
  reader.codes.gather(found, winner_at, [&](int) { return channel.sub; });
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    const float query = queries[__shfl_sync(kAllLanes, own_query, i) * winners.dim];
    Slope slope{__shfl_sync(kAllLanes, own_slope.first, i), 0};
    float value = 0;
    if constexpr (kReadsWinners) {
      slope.second = __shfl_sync(kAllLanes, own_slope.second, i);
      value = reader.centroid(__shfl_sync(kAllLanes, own_list, i), channel)[0] +
              reader.codeword(found[i], channel)[0];
    }
    const float term = slope.by_winner(kReadsWinners ? winners.metric : Metric::kIp, query, value);
    terms[i] = slope.first == 0 ? 0 : term;
  }
#pragma unroll 1
  for (int turn = 0; turn < kTableWarps; ++turn) {
    __syncthreads();
    if (turn != warp_id()) continue;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      const uint32_t row = found[i] - first_code;
      if (row < codes) table[row * kWarp] += terms[i];
    }
  }
}

// A block for a slab, a share and a pass. Under kIp the winners' values play no part.
template <bool kReadsWinners>
__global__ void __launch_bounds__(kTableWarps* kWarp, 6)
    codeword_sums_kernel(Reader reader, Shares shares) {
  const Winners& winners = reader.winners;
  const int wanted = blockIdx.x % shares.slabs * kWarp + lane_id();
  const int share = blockIdx.x / shares.slabs % shares.count;
  const uint32_t first_code = blockIdx.x / shares.slabs / shares.count * shares.codes;
  const Channel channel = reader.channel(wanted);
  float* table = dynamic_shared<float>() + lane_id();
  for (int code = warp_id(); code < shares.codes; code += kTableWarps) table[code * kWarp] = 0;
  reader.codes.open();
  const int64_t end = min((share + 1) * shares.winners, winners.size());
  with_elements(winners.queries, [&](const auto* queries) {
    for (int64_t first = share * shares.winners; first < end; first += blockDim.x) {
      add_winners<kReadsWinners>(reader, queries, first + warp_id() * kWarp, end, channel,
                                 first_code, shares.codes, table);
    }
  });
  __syncthreads();
  if (wanted >= winners.dim) return;
  float* sums = shares.sums + (share * winners.codebook.ksub + first_code) * winners.dim + wanted;
#pragma unroll 8
  for (int code = warp_id(); code < shares.codes; code += kTableWarps)
    sums[code * winners.dim] = table[code * kWarp];
}

__global__ void add_shares_kernel(Shares shares, Codebook book, float* gradients) {
  const int64_t size = book.ksub * book.dim();
  for (int64_t i = grid_thread(); i < size; i += grid_threads()) {
    float sum = 0;
#pragma unroll 16
    for (int share = 0; share < shares.count; ++share) sum += shares.sums[share * size + i];
    const int64_t code = i / book.dim(), channel = i % book.dim();
    gradients[(channel / book.dsub * book.ksub + code) * book.dsub + channel % book.dsub] = sum;
  }
}

Reader reader_of(CudaContext& context, const Winners& winners) {
  narrow_size(winners.dim, "D");
  const int64_t coded = winners.kind == Kind::kFloats ? 0 : winners.size();
  Reader reader{winners, {static_cast<const uint8_t*>(winners.rows.data), coded, winners.format}};
  if (winners.metric == Metric::kCosine && winners.size() > 0) {
    Slope* slopes = context.scratch<Slope>(winners.size());
    launch(context, cosine_slopes_kernel, thread_each(winners.size() * kWarp), reader, slopes);
    reader.cosine_slopes = slopes;
  }
  return reader;
}

}  // namespace
}  // namespace cuda

void query_gradients(CudaContext& context, const QueryGradients& args) {
  using namespace cuda;
  const Winners& winners = args.winners;
  const Reader reader = reader_of(context, winners);
  const bool fours = winners.kind == Kind::kProductCodes &&
                     in_fours(winners.codebook.data, winners.codebook.dsub) &&
                     in_fours(winners.centroids, winners.dim);
  const int width = fours ? 4 : 1, slabs = ceil_div<int64_t>(winners.dim, kWarp * width);
  const int threads = kWarp * power_of_two(winners.k / 64, 1, 16);
  launch(context, fours ? query_gradients_kernel<4> : query_gradients_kernel<1>,
         {slabs * winners.count, threads, threads * width * int64_t{sizeof(float)}}, reader,
         args.gradients, slabs);
}

void codebook_gradients(CudaContext& context, const CodebookGradients& args) {
  using namespace cuda;
  constexpr int kMostBlocksOnProcessor = 16;
  const Winners& winners = args.winners;
  const Codebook& book = winners.codebook;
  const Reader reader = reader_of(context, winners);
  const Device device = Device::current();
  Shares shares{};
  shares.slabs = ceil_div<int>(winners.dim, kWarp);
  shares.codes = std::min<int>(book.ksub, kCodesInTable);
  const int table_bytes = shares.codes * kWarp * sizeof(float);
  const int64_t blocks_of_share = shares.slabs * (book.ksub / shares.codes);
  const int at_once = device.processors * std::min(device.block_shared_bytes / (table_bytes + 1024),
                                                   kMostBlocksOnProcessor);
  shares.count =
      std::max<int>(std::min(winners.size() / kCodesInTable, at_once / blocks_of_share), 1);
  shares.winners = ceil_div<int64_t>(winners.size(), shares.count);
  shares.sums = context.scratch<float>(shares.count * book.ksub * book.dim());
  tally("shares", shares.count);
  launch(context,
         winners.metric == Metric::kIp ? codeword_sums_kernel<false> : codeword_sums_kernel<true>,
         {shares.count * blocks_of_share, kTableWarps * kWarp, table_bytes}, reader, shares);
  launch(context, add_shares_kernel, thread_each(book.ksub * book.dim()), shares, book,
         args.gradients);
}

}  // namespace torchpq
