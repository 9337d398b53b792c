// The pass over the tensor cores, which stream.cuh describes.
#include <cuda_pipeline.h>

#include "kernels/cuda/encode/stream.cuh"

namespace torchpq::cuda {
namespace {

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
    const auto product = static_cast<uint16_t>(products_);
    const float best = max_over_lanes<4>(first_), length = length_in(sizes),
                sum = stream.rounding.sum;
    float error = 0, reach = 0;  // of the codeword that has the best merit; ties make it several
    for (uint32_t columns = columns_from(best); columns != 0; columns &= columns - 1) {
      const int codeword =
          product * kCodewordsAtOnce + index_of_bit(__ffs(columns) - 1, lane_id() % 4);
      const uint32_t theirs = __byte_perm(stream.term_of(codeword)->z, 0, 0x1032);
      reach = fmaxf(reach, length_in(theirs));
      error = fmaxf(error, loss_in(sizes) * length_in(theirs) + length * loss_in(theirs));
    }
    error = max_over_lanes<4>(error), reach = max_over_lanes<4>(reach);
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
    for (auto tile = TileChunks::at(half_for(turn), kCodewordsAtOnce); product < end;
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
  const auto dim = static_cast<int>(job.dim);
  const int steps = steps_for(job.dim), product_bytes = chunks_in_product(steps) * sizeof(uint4);
  const int products = static_cast<int>(ceil_div<int64_t>(job.count, kCodewordsAtOnce));
  const Sample sample{{job.codewords, Dtype::kFloat32}, job.count, dim};
  const Stream stream{job,
                      measure_frame(context, sample, {dim, dim, steps * kStepDims}),
                      Rounding(steps * kStepDims),
                      in_fours(job.x, dim) && in_fours(job.codewords, job.dim),
                      products,
                      std::min(device.block_shared_bytes / 2 / product_bytes, 4),
                      context.scratch<uint4>(int64_t{products} * chunks_in_product(steps)),
                      context.scratch<Rivals>(4 * job.rows)};
  narrow_codewords(context, stream);
  const int warpgroups = choose_warpgroups(device, job.rows, steps);
  launch(context, kernel_for(steps),
         {ceil_div<int64_t>(job.rows, warpgroups * kOperandVectors), warpgroups * kWarpgroup,
          2 * stream.stage_products * product_bytes},
         stream, device.processors);
  settle_rivals(context, stream);
}

}  // namespace torchpq::cuda
