// With u the row and r the codeword in the frame, the nearest has the highest merit u.r - |r|^2
// / 2. The tensor cores give each merit plus its rounding error; docs/cuda-kernels.md derives that.
//
// A lane's merits of a row form a grid: 16 columns for each product of 64 codewords. It keeps the
// best of each column, and the best three products. Whatever may rival the best merit lies where a
// good column meets a good product, and that is mostly one place. Differences settle the others.
#include <cuda_pipeline.h>

#include "kernels/cuda/encode/streamed_codewords.cuh"
#include "kernels/cuda/search/float_queries.cuh"
#include "kernels/cuda/search/frame.cuh"
#include "kernels/cuda/search/product_pass.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kProductWords = 64;  // codewords
constexpr int kColumns = kProductWords / 4;
constexpr int kMostSteps = 8, kStepDims = kStepBytes / sizeof(__half);
constexpr int64_t kMostCodewords = kProductWords << 16;
constexpr float kLongest = 1e14f, kNoMerit = -1e30f;

constexpr int steps_for(int64_t dim) {
  const int steps = static_cast<int>(ceil_div<int64_t>(dim, kStepDims));
  return steps <= 4 ? steps : round_up(steps, 2);
}

constexpr int most_warpgroups(int steps) { return steps <= 4 ? 4 : 3; }  // for their registers
constexpr int chunks_in_product(int steps) { return (1 + 4 * steps) * kProductWords; }

// Where a lane's rivals for a row lie.
struct alignas(8) Rivals {
  static constexpr int kNone = -1, kAll = -2;

  uint16_t columns;  // a bit each
  uint16_t product;
  int others;  // a second product, kNone or kAll
};

struct Stream {
  Assignment job;
  Frame frame;
  Rounding rounding;
  bool fours;
  int products;
  int stage_products;  // in each half of shared memory
  uint4* narrowed;     // (products, 1 + 4 * steps, kProductWords): tiles of tile_product.cuh
  Rivals* rivals;      // (rows, 4)

  __device__ int steps() const { return frame.positions / kStepDims; }

  __device__ uint4* term_of(int codeword) const {
    return narrowed + int64_t{codeword / kProductWords} * chunks_in_product(steps()) +
           codeword % kProductWords;
  }
};

// Rounds a vector to float16, and measures it and what that loses.
struct Narrower {
  float squares = 0, errors = 0;

  __device__ uint32_t pair(float low, float high) {
    const auto held = [](float value) { return fminf(fmaxf(value, -65504.f), 65504.f); };
    const uint32_t halves = pack_halves(held(low), held(high));
    const float2 kept = __half22float2(reinterpret_cast<const __half2&>(halves));
    squares = fmaf(low, low, fmaf(high, high, squares));
    errors = add_term(add_term(errors, Metric::kL2, low, kept.x), Metric::kL2, high, kept.y);
    return halves;
  }

  // By the `lanes` that share the vector: its length and its loss, rounded up to two bfloat16.
  __device__ uint32_t finish(int lanes) {
    squares = sum_over_lanes(squares, lanes);
    const float length = fmaf(sqrtf(squares), 1.001f, 0x1p-20f);
    const float loss = fmaf(sqrtf(sum_over_lanes(errors, lanes)), 1.001f, 0x1p-22f * length);
    const __nv_bfloat162 both{__float2bfloat16_ru(length), __float2bfloat16_ru(loss)};
    return reinterpret_cast<const uint32_t&>(both);
  }
};

__device__ float length_in(uint32_t sizes) { return __uint_as_float(sizes << 16); }
__device__ float loss_in(uint32_t sizes) { return __uint_as_float(sizes & 0xffff0000); }

// A warp a codeword, whose term is (t0, t1, t2, 0, loss, length, 0, 0). One that pads, is not
// finite or is too long becomes zeros, of no merit.
__global__ void narrow_codewords_kernel(const __grid_constant__ Stream stream) {
  constexpr int kWordsInLane = kMostSteps * kStepWords / kWarp;
  const Assignment& job = stream.job;
  const int codeword = static_cast<int>(grid_thread() / kWarp);
  const float scale = stream.frame.find_scale();
  if (grid_thread() == 0) *stream.frame.scale = scale;
  const auto value = [&](int dim) {
    if (codeword >= job.count || dim >= job.dim) return 0.f;
    return (job.codewords[codeword * job.dim + dim] - stream.frame.centre[dim]) * scale;
  };
  Narrower narrower;
  uint32_t words[kWordsInLane];
#pragma unroll
  for (int i = 0; i < kWordsInLane; ++i) {
    const int dim = 2 * (i * kWarp + lane_id());
    words[i] = narrower.pair(value(dim), value(dim + 1));
  }
  const uint32_t sizes = narrower.finish(kWarp);
  const bool counts = codeword < job.count && length_in(sizes) < 10 * kLongest;

  uint4* term = stream.term_of(codeword);
#pragma unroll
  for (int i = 0; i < kWordsInLane; ++i) {
    const int word = i * kWarp + lane_id(), place = place_in_step(word % kStepWords);
    if (word >= stream.steps() * kStepWords) break;
    uint4* chunk = term + (1 + word / kStepWords * 4 + place / 4) * kProductWords;
    reinterpret_cast<uint32_t*>(chunk)[place % 4] = counts ? words[i] : 0;
  }
  const uint2 parts =
      in_three_bfloat16(counts ? narrower.squares * (2 * stream.rounding.sum - 0.5f) : kNoMerit);
  if (lane_id() == 0) *term = {parts.x, parts.y, counts ? __byte_perm(sizes, 0, 0x1032) : 0, 0};
}

// What a lane keeps of one row's merits.
class Leaders {
 public:
  __device__ Leaders() {
    for (float& merit : of_column_) merit = -INFINITY;
  }

  // The row is the lane's `h`-th.
  __device__ void add(const float (&sums)[2 * kColumns], int h, int product) {
    float best = sums[2 * h];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float merit = sums[column / 2 * 4 + 2 * h + column % 2];
      of_column_[column] = fmaxf(of_column_[column], merit);
      if (column > 0) best = fmaxf(best, merit);
    }
    const bool is_first = best > first_;
    if (best > second_) products_ = __byte_perm(products_, product, is_first ? 0x1054 : 0x5410);
    third_ = fmaxf(third_, fminf(second_, best));
    second_ = fmaxf(second_, fminf(first_, best));
    first_ = fmaxf(first_, best);
  }

  // By the row's four lanes. `sizes` are the row's.
  __device__ Rivals rivals(const Stream& stream, uint32_t sizes) const {
    const auto over_row = [](float value) {
      for (const int lanes : {1, 2}) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, lanes));
      return value;
    };
    const auto product = static_cast<uint16_t>(products_);
    const float best = over_row(first_), length = length_in(sizes), sum = stream.rounding.sum;
    float error = 0, reach = 0;  // of the codeword that has the best merit; ties make it several
    for (uint32_t columns = columns_from(best); columns != 0; columns &= columns - 1) {
      const int codeword =
          product * kProductWords + index_of_bit(__ffs(columns) - 1, lane_id() % 4);
      const uint32_t theirs = __byte_perm(stream.term_of(codeword)->z, 0, 0x1032);
      reach = fmaxf(reach, length_in(theirs));
      error = fmaxf(error, loss_in(sizes) * length_in(theirs) + length * loss_in(theirs));
    }
    error = over_row(error), reach = over_row(reach);
    const float scale = *stream.frame.scale, least = kUnderflowingDistance * scale;
    const float limit =
        best - fmaf(2.02f, fmaf(sum, 2 * reach * reach + length * length, error), least * least);
    const bool is_bounded = length + reach < fminf(kLongest, 1e18f * scale) && best > kNoMerit / 2;
    if (!is_bounded) return {0xffff, 0, Rivals::kAll};
    return {static_cast<uint16_t>(columns_from(limit)), product,
            third_ >= limit    ? Rivals::kAll
            : second_ >= limit ? static_cast<int>(products_ >> 16)
                               : Rivals::kNone};
  }

 private:
  __device__ uint32_t columns_from(float merit) const {
    uint32_t columns = 0;
#pragma unroll
    for (int column = 0; column < kColumns; ++column)
      columns |= uint32_t{of_column_[column] >= merit} << column;
    return columns;
  }

  float of_column_[kColumns];
  float first_ = -INFINITY, second_ = -INFINITY, third_ = -INFINITY;
  uint32_t products_ = 0;  // the first in the low half, and the second
};

// Lane t narrows chunk t of each step of its two rows. A row's term is (1, 1, 1, 0, length, loss).
template <int kSteps>
__device__ uint4 narrow_rows(const Stream& stream, const int64_t (&rows)[2],
                             uint4 (&operands)[2 * kSteps], uint32_t (&sizes)[2]) {
  const int dim = static_cast<int>(stream.job.dim);
  const float scale = *stream.frame.scale;
  Narrower narrowers[2];
  with_width(stream.fours, [&](auto width) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t words[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int h = i / 2, first = step * kStepDims + lane_id() % 4 * 8 + i % 2 * 4;
        const Four<float> x = load_four(stream.job.x + rows[h] * dim, first, dim, width == 4),
                          centre = load_piece<4>(stream.frame.centre + first);
        for (int j = 0; j < 4; j += 2) {
          words[h][i % 2 * 2 + j / 2] =
              narrowers[h].pair((x[j] - centre[j]) * scale, (x[j + 1] - centre[j + 1]) * scale);
        }
      }
      operands[2 * step] = {words[0][0], words[1][0], words[0][1], words[1][1]};
      operands[2 * step + 1] = {words[0][2], words[1][2], words[0][3], words[1][3]};
    }
  });
  for (uint4& operand : operands) pin(operand);
  for (int h = 0; h < 2; ++h) sizes[h] = narrowers[h].finish(4);
  return term_operand({kThreeOnes.x, kThreeOnes.y, sizes[0], 0},
                      {kThreeOnes.x, kThreeOnes.y, sizes[1], 0});
}

// Half of shared memory fills while the other is multiplied.
template <int kSteps>
__global__ void __launch_bounds__(most_warpgroups(kSteps) * kWarpgroup, 1)
    stream_codewords_kernel(const __grid_constant__ Stream stream, int blocks_at_once) {
  constexpr int kChunks = chunks_in_product(kSteps);
  const Assignment& job = stream.job;
  const auto half_for = [&](int turn) {
    return dynamic_shared<uint4>() + turn * stream.stage_products * kChunks;
  };
  const auto send_for = [&](int first, int turn) {
    const int chunks = min(stream.stage_products, stream.products - first) * kChunks;
    for (int i = threadIdx.x; i < chunks; i += blockDim.x)
      __pipeline_memcpy_async(half_for(turn) + i, stream.narrowed + int64_t{first} * kChunks + i,
                              16);
    __pipeline_commit();
  };
  send_for(0, 0);

  const auto row_of_lane = [&](int h) {
    return grid_thread() / kWarp * 16 + lane_id() / 4 + 8 * h;
  };
  uint4 operands[2 * kSteps];
  uint32_t sizes[2];
  const uint4 terms = narrow_rows<kSteps>(
      stream, {min(row_of_lane(0), job.rows - 1), min(row_of_lane(1), job.rows - 1)}, operands,
      sizes);
  // For the block that will take this one's place.
  const int64_t later = (int64_t{blockIdx.x} + blocks_at_once) * (blockDim.x / 2) + threadIdx.x;
  if (threadIdx.x < blockDim.x / 2 && later < job.rows)
    prefetch_row(job.x + later * job.dim, job.dim * sizeof(float));

  Leaders leaders[2];
#pragma unroll 1
  for (int product = 0, turn = 0; product < stream.products; turn ^= 1) {
    const int end = min(product + stream.stage_products, stream.products);
    __pipeline_wait_prior(0);
    publish_tile();
    __syncthreads();
    send_for(end, turn ^ 1);
#pragma unroll 1
    for (auto tile = TileChunks::at(half_for(turn), kProductWords); product < end;
         ++product, tile = tile.from(kChunks)) {
      float sums[2 * kColumns];
      begin_products();
      multiply<Operands::kBfloat16>(sums, terms, {tile.start, 0});
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        multiply<Operands::kFloat16>(sums, operands[i], tile.skip(1 + 2 * i));
      finish_products(sums);
      for (int h = 0; h < 2; ++h) leaders[h].add(sums, h, product);
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Rivals rivals = leaders[h].rivals(stream, sizes[h]);
    if (row_of_lane(h) < job.rows) stream.rivals[4 * row_of_lane(h) + lane_id() % 4] = rivals;
  }
}

// The rivals that lane t found for a row, numbered from 0.
struct RivalList {
  Rivals rivals;
  int t;

  __device__ int size(int products) const {
    return __popc(rivals.columns) *
           (rivals.others == Rivals::kAll ? products : 1 + (rivals.others != Rivals::kNone));
  }

  __device__ int at(int index) const {
    const int columns = __popc(rivals.columns), turn = index / columns;
    const int product = rivals.others == Rivals::kAll ? turn
                        : turn == 0                   ? rivals.product
                                                      : rivals.others;
    return product * kProductWords + index_of_bit(__fns(rivals.columns, 0, index % columns + 1), t);
  }
};

// By a whole warp, with the search's own sums.
__device__ uint32_t nearest_rival(const Stream& stream, const FloatQueries& queries, int lanes,
                                  int64_t row, int count) {
  Key best = kNoKey;
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp) {
    int index = min(first + lane_id(), count - 1), codeword = 0;
    for (int t = 0; t < 4; ++t) {
      const RivalList list{stream.rivals[4 * row + t], t};
      const int size = list.size(stream.products);
      if (index >= 0 && index < size) codeword = min(list.at(index), int(stream.job.count) - 1);
      index -= size;
    }
    const int real = min(count - first, kWarp);
    const Grade grade = grade_rows(queries, row, real, lanes, stream.fours, [&](const auto& part) {
      return [&](int holder) {
        const float* own =
            stream.job.codewords + __shfl_sync(kAllLanes, codeword, holder) * stream.job.dim;
        return part.score(nullptr, Metric::kL2, [&](int i) { return own + part.dims[i]; });
      };
    });
    if (lane_id() < real) best = min(best, make_key(grade, codeword));
  }
  const Grade least = __reduce_min_sync(kAllLanes, grade_of(best));
  return __reduce_min_sync(kAllLanes, grade_of(best) == least ? row_of(best) : ~0u);
}

// A warp for eight rows.
__global__ void settle_rivals_kernel(const __grid_constant__ Stream stream,
                                     const __grid_constant__ FloatQueries queries, int lanes) {
  const Assignment& job = stream.job;
  const int64_t row = grid_thread() / 4;
  const RivalList own{row < job.rows ? stream.rivals[grid_thread()] : Rivals{}, lane_id() % 4};
  const int count = sum_over_lanes(own.size(stream.products), 4);
  if (count == 1 && own.rivals.columns != 0) job.labels.set(row * job.m + job.sub, own.at(0));
  for (unsigned open = __ballot_sync(kAllLanes, count > 1 && own.t == 0); open != 0;
       open &= open - 1) {
    const int lane = __ffs(open) - 1;
    const uint32_t label = nearest_rival(stream, queries, lanes, __shfl_sync(kAllLanes, row, lane),
                                         __shfl_sync(kAllLanes, count, lane));
    if (lane_id() == lane) job.labels.set(row * job.m + job.sub, label);
  }
}

// Large blocks share their reading of the codewords, and small ones finish together.
int choose_warpgroups(const Device& device, int64_t rows, int steps) {
  const auto cost = [&](int warpgroups) {
    const int64_t at_once = int64_t{device.processors} * warpgroups * kOperandVectors;
    return ceil_div(rows, at_once) * (warpgroups + 0.7);
  };
  int best = 1;
  for (int other = 2; other <= most_warpgroups(steps); ++other)
    best = cost(other) < cost(best) ? other : best;
  return best;
}

auto kernel_for(int steps) {
  return steps == 1   ? stream_codewords_kernel<1>
         : steps == 2 ? stream_codewords_kernel<2>
         : steps == 3 ? stream_codewords_kernel<3>
         : steps == 4 ? stream_codewords_kernel<4>
         : steps == 6 ? stream_codewords_kernel<6>
                      : stream_codewords_kernel<kMostSteps>;
}

}  // namespace

bool suits_streaming(const Device& device, const Assignment& job) {
  const bool is_enough = job.rows >= 2 * kOperandVectors * device.processors ||
                         job.rows >= std::max<int64_t>(2 * kOperandVectors, job.count / 8);
  return is_enough && scan_choice() == ScanChoice::kFastest && job.dim <= kMostSteps * kStepDims &&
         job.count <= kMostCodewords &&
         job.count * (steps_for(job.dim) + 1) * kStepBytes <= kScratchLimit / 2;
}

void stream_codewords(CudaContext& context, const Device& device, const Assignment& job) {
  tally("streamed");
  const FloatQueries queries(job.x, nullptr, job.dim, Metric::kL2);
  const int steps = steps_for(job.dim), product_bytes = chunks_in_product(steps) * sizeof(uint4);
  const int products = static_cast<int>(ceil_div<int64_t>(job.count, kProductWords));
  const Sample sample{{job.codewords, Dtype::kFloat32}, job.count, queries.dim};
  const Stream stream{job,
                      measure_frame(context, sample, {queries.dim, queries.dim, steps * kStepDims}),
                      Rounding(steps * kStepDims),
                      queries.in_fours() && in_fours(job.codewords, job.dim),
                      products,
                      std::min(device.block_shared_bytes / 2 / product_bytes, 4),
                      context.scratch<uint4>(int64_t{products} * chunks_in_product(steps)),
                      context.scratch<Rivals>(4 * job.rows)};
  launch(context, narrow_codewords_kernel, thread_each(int64_t{products} * kProductWords * kWarp),
         stream);
  const int warpgroups = choose_warpgroups(device, job.rows, steps);
  launch(context, kernel_for(steps),
         {ceil_div<int64_t>(job.rows, warpgroups * kOperandVectors), warpgroups * kWarpgroup,
          2 * stream.stage_products * product_bytes},
         stream, device.processors);
  launch(context, settle_rivals_kernel, thread_each(4 * job.rows), stream, queries,
         lanes_for_row(queries.dim, stream.fours));
}

}  // namespace torchpq::cuda
