// A tile of a list's scalar codes in shared memory, as int8, and what turns their products into
// bounds.
//
// A product gives lane t of each four the columns 8j + 2t + e. Within a strip those hold the rows
// 16t + 2j + e, so that the lane has two whole groups:
//
//   column  0  1  2  3  4  5  6  7 | 8  9 10 11 ...
//   row     0  1 16 17 32 33 48 49 | 2  3 18 19 ...
#pragma once

#include <cuda_pipeline.h>

#include "kernels/cuda/byte_rows.cuh"
#include "kernels/cuda/rows/scalar/integer_scan.cuh"
#include "kernels/cuda/scalar_rows.cuh"
#include "kernels/cuda/search/tile_product.cuh"

namespace torchpq::cuda {

// For a pair, no row costs less than
//
//   of_pair * (a term of the pair) + of_product * step * product - reach * error + (another)
struct RowTerms {
  float of_pair;  // NaN for a row that is masked or does not exist
  float of_product;
};

struct TileTerms {
  alignas(16) RowTerms rows[2 * kStripRows];                 // by column
  alignas(8) float reaches[2 * kStripRows / kGroupRows];  // the largest in each group
  float offset_length;
};

// Shared memory holds the list's offset, which is its centroid less the centre, and then the tile's
// chunks. Those lie an odd distance apart, so that the chunks of a row fall in different banks.
class CodeTile {
 public:
  __device__ CodeTile(const IntegerBatch& batch, const Item& item, int begin)
      : batch_(batch),
        first_row_(item.list_begin + begin),
        rows_(min(batch.plan.tile_rows, item.end - begin)) {}

  __device__ int columns() const { return round_up(rows_, kStripRows); }
  __device__ TileChunks chunks() const { return TileChunks::at(memory(), stride()); }

  __device__ static TileTerms& terms() {
    __shared__ TileTerms of_block;
    return of_block;
  }

  // By the whole block, like the next two. Eight lanes share a row.
  template <int kAlignment, int kBits>
  __device__ void start_loading(const ByteRows& codes) const {
    const int chunks = batch_.plan.steps * kBits / 2;
#pragma unroll(kAlignment == 16 ? 2 : 1)
    for (int row = threadIdx.x / 8; row < rows_; row += blockDim.x / 8) {
      uint4* column = memory() + column_of(row);
#pragma unroll 2
      for (int chunk = threadIdx.x % 8; chunk < chunks; chunk += 8) {
        if (kBits == 8 && kAlignment == 16 && chunk < codes.chunks()) {
          __pipeline_memcpy_async(column + chunk * stride(), codes.row(first_row_ + row) + 16 * chunk, 16);
          continue;
        }
        const uint4 words = codes.chunk<kAlignment>(first_row_ + row, chunk);
        if (kBits == 8) {
          column[chunk * stride()] = words;
        } else {
          column[2 * chunk * stride()] = widened(words.x, words.y);
          column[(2 * chunk + 1) * stride()] = widened(words.z, words.w);
        }
      }
    }
    __pipeline_commit();
  }

  __device__ void set_offset(int list) const {
    const FloatQueries& queries = batch_.queries;
    const float* centroid = queries.at(0, list).centroid;
    for (int i = threadIdx.x; i < batch_.plan.steps * kStepBytes; i += blockDim.x)
      offset()[i] = centroid != nullptr && i < queries.dim ? centroid[i] - batch_.centre(i) : 0;
  }

  // A thread a column.
  __device__ void finish_loading(const ScalarCodes& stored) const {
    const int column = threadIdx.x, row = row_of_column(column), dim = batch_.queries.dim;
    const bool exists = column < columns() && row < rows_;
    const bool real = exists && batch_.problem.allows(first_row_ + row);
    const bool has_nibbles = stored.format.bits == 4;
    const float scale = exists ? stored.scales[first_row_ + row] / (has_nibbles ? 16 : 1) : 0;
    __pipeline_wait_prior(0);
    __syncthreads();
    if (column < columns()) {
      if (has_nibbles && dim % 2 == 1)  // the padding
        reinterpret_cast<char*>(memory() + dim / 16 * stride() + column)[dim % 16] = 0;
      set_terms(column, scale, real);
    }
    publish_tile();
    __syncthreads();
  }

 private:
  __device__ static int column_of(int row) {
    return (row & ~(kStripRows - 2)) | (row & 0xe) << 2 | (row & 0x30) >> 3;
  }
  __device__ static int row_of_column(int column) {
    return (column & ~(kStripRows - 2)) | (column & 0x38) >> 2 | (column & 6) << 3;
  }

  // Sixteen nibbles as bytes of 16 times their value.
  __device__ static uint4 widened(uint32_t front, uint32_t back) {
    constexpr uint32_t kHigh = 0xf0f0f0f0;
    const auto bytes = [](uint32_t word, uint32_t order) {
      return __byte_perm(word << 4, word, order) & kHigh;
    };
    return {bytes(front, 0x5140), bytes(front, 0x7362), bytes(back, 0x5140), bytes(back, 0x7362)};
  }

  __device__ static float* offset() { return dynamic_shared<float>(); }
  __device__ uint4* memory() const {
    return reinterpret_cast<uint4*>(offset() + batch_.plan.steps * kStepBytes);
  }
  __device__ int stride() const { return batch_.plan.tile_rows + batch_.padding; }

  // Calls body(four integers, their offsets) along a row.
  template <class Body>
  __device__ void for_words(int column, const Body& body) const {
#pragma unroll 2
    for (int chunk = 0; chunk < 4 * batch_.plan.steps; ++chunk) {
      const uint4 loaded = memory()[chunk * stride() + column];
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      for (int i = 0; i < 4; ++i) body(words[i], load_piece<4>(offset() + 16 * chunk + 4 * i));
    }
  }

  // With y the row and w the offset, l2 needs |w + y|^2 - |w|^2 and the cosine |w + y|.
  __device__ void set_terms(int column, float scale, bool real) const {
    const FloatQueries& queries = batch_.queries;
    const bool is_l2 = queries.metric == Metric::kL2;
    int squares = 0;
    float sums[4] = {}, offset_squares = 0;
    const auto sum_up = [&](const auto& add) {
      for_words(column, [&](uint32_t word, Four<float> w) {
        squares = __dp4a(static_cast<int>(word), static_cast<int>(word), squares);
        for (int j = 0; j < 4; ++j) add(sums[j], w[j], scalar_value<8>(word, j, scale));
      });
    };
    if (is_l2)
      sum_up([](float& sum, float w, float y) { sum = fmaf(y, fmaf(2, w, y), sum); });
    else if (queries.is_cosine)
      sum_up([](float& sum, float w, float y) { sum = fmaf(w + y, w + y, sum); });
    else
      sum_up([](float&, float, float) {});
    for (int i = lane_id(); i < queries.dim; i += kWarp)
      offset_squares = fmaf(offset()[i], offset()[i], offset_squares);

    // Both are rounded up, past anything that underflows.
    const float offset_length = sqrtf(sum_over_lanes(offset_squares, kWarp)) * 1.001f + 0x1p-56f;
    const float length = fabsf(scale) * sqrtf(static_cast<float>(squares)) * 1.001f + 0x1p-100f;
    const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const float weight = is_l2 ? 2 : queries.is_cosine ? rsqrtf(sum) : 1;
    const bool is_bounded = length + offset_length < kLongestBounded && weight < 0x1p50f;
    const float slack = 4 * batch_.rounding() * length * (length + 2 * offset_length);

    terms().rows[column] = {!real ? NAN : is_l2 ? sum - slack : weight, -weight * scale};
    float reach = !real ? 0 : is_bounded ? weight * length : INFINITY;
    for (const int lanes : {1, 8, 16})
      reach = fmaxf(reach, __shfl_xor_sync(kAllLanes, reach, lanes));
    if (row_of_column(column) % kGroupRows == 0)
      terms().reaches[row_of_column(column) / kGroupRows] = reach;
    if (column == 0) terms().offset_length = offset_length;
  }

  const IntegerBatch& batch_;
  int first_row_;
  int rows_;
};

}  // namespace torchpq::cuda
