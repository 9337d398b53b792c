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
//   of_pair * (a term of the pair) + of_product * step * product
//     - of_error * error - of_length * length + (another)
struct RowTerms {
  float of_pair;  // NaN for a row that is masked or does not exist
  float of_product;
};

// The largest of its rows'.
struct GroupTerms {
  float of_error;  // infinite if a row cannot be bounded
  float of_length;
};

struct TileTerms {
  alignas(16) RowTerms rows[2 * kStripRows];  // by column
  alignas(16) GroupTerms groups[2 * kStripRows / kGroupRows];
};

// Shared memory holds the list's Offset and its two vectors, and then the tile's chunks. Those lie
// an odd distance apart, so that the chunks of a row fall in different banks.
class CodeTile {
 public:
  __device__ CodeTile(const IntegerBatch& batch, const Item& item, int begin)
      : batch_(batch),
        first_row_(item.list_begin + begin),
        rows_(min(batch.plan.tile_rows, item.end - begin)) {}

  __device__ int columns() const { return round_up(rows_, kStripRows); }
  __device__ TileChunks chunks() const { return TileChunks::at(memory(), stride()); }

  __device__ static const Offset& offset() { return *dynamic_shared<Offset>(); }

  __device__ static TileTerms& terms() {
    __shared__ TileTerms of_block;
    return of_block;
  }

  // The loading steps, by the whole block. Each lane looks up one of its warp's rows, so
  // that they share the wait, and sends for it and for its column's scale.
  __device__ void send_for_rows(const ByteRows& codes, const ScalarCodes& stored) {
    const int own = 4 * warp_id() + lane_id() / 4 * (blockDim.x / 8) + lane_id() % 4;
    looked_up_ = stored_row(min(own, rows_ - 1));
    if (own < rows_) prefetch_row(codes.row(looked_up_), 16 * codes.chunks());
    const int row = row_of_column(threadIdx.x);
    scale_ = threadIdx.x < columns() && row < rows_ ? stored.scales[stored_row(row)] : 0;
  }

  // Eight lanes share a row.
  template <int kAlignment, int kBits>
  __device__ void load(const ByteRows& codes) const {
    constexpr int kTurns = 8, kTogether = kAlignment == 16 ? kTurns : 1;
    const int chunks = batch_.plan.steps * kBits / 2, apart = blockDim.x / 8, first = 4 * warp_id();
#pragma unroll 1
    for (int chunk = lane_id() % 8; chunk - lane_id() % 8 < chunks; chunk += 8) {
#pragma unroll 1
      for (int turn = 0; first + turn * apart < rows_; turn += kTogether) {
        const auto row_of = [&](int i) { return first + (turn + i) * apart + lane_id() / 8; };
        uint4 words[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const uint32_t stored =
              __shfl_sync(kAllLanes, looked_up_, 4 * (turn + i) + lane_id() / 8);
          words[i] = row_of(i) < rows_ ? codes.chunk<kAlignment>(stored, chunk) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (row_of(i) >= rows_ || chunk >= chunks) continue;
          uint4* column = memory() + column_of(row_of(i));
          if (kBits == 8) {
            column[chunk * stride()] = words[i];
          } else {
            column[2 * chunk * stride()] = widened(words[i].x, words[i].y);
            column[(2 * chunk + 1) * stride()] = widened(words[i].z, words[i].w);
          }
        }
      }
    }
  }

  __device__ void start_loading_offset(int list) const {
    const int count = Offset::chunks(batch_.plan.steps);
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      __pipeline_memcpy_async(dynamic_shared<uint4>() + i, batch_.offsets + (list * count + i), 16);
    __pipeline_commit();
  }

  // A thread a column.
  __device__ void finish_loading(const ScalarCodes& stored) const {
    const int column = threadIdx.x, row = row_of_column(column), dim = batch_.queries.dim;
    const bool exists = column < columns() && row < rows_;
    const bool real = exists && batch_.problem.allows(first_row_ + row);
    const bool has_nibbles = stored.format.bits == 4;
    const float scale = has_nibbles ? scale_ / 16 : scale_;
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
  __device__ uint32_t stored_row(int row) const {
    return batch_.problem.lists.row_at(first_row_ + row);
  }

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

  __device__ int chunk_count() const { return batch_.plan.steps * (kStepBytes / 16); }
  __device__ static uint4* coarse() { return dynamic_shared<uint4>() + 1; }
  __device__ uint4* fine() const { return coarse() + chunk_count(); }
  __device__ uint4* memory() const { return fine() + chunk_count(); }
  __device__ int stride() const { return batch_.plan.tile_rows + 1; }

  __device__ static int add_products(int sum, uint4 a, uint4 b) {
    const auto add = [&](int x, int y) { sum = __dp4a(x, y, sum); };
    add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
    return sum;
  }

  // With y the row and w the offset, l2 needs |w + y|^2 - |w|^2 and the cosine |w + y|.
  __device__ void set_terms(int column, float scale, bool real) const {
    const FloatQueries& queries = batch_.queries;
    int squares = 0, by_coarse = 0, by_fine = 0;
#pragma unroll 4
    for (int chunk = 0; chunk < chunk_count(); ++chunk) {
      const uint4 integers = memory()[chunk * stride() + column];
      squares = add_products(squares, integers, integers);
      by_coarse = add_products(by_coarse, integers, coarse()[chunk]);
      by_fine = add_products(by_fine, integers, fine()[chunk]);
    }
    const Offset offset = CodeTile::offset();
    const float product = fmaf(by_fine, 1 / Offset::kFineLevels, by_coarse) * offset.step * scale;
    const float added = fmaf(squares * scale, scale, 2 * product);
    // Rounded up, past anything that underflows.
    const float length = fabsf(scale) * sqrtf(squares) * 1.001f + 0x1p-100f;
    const float rounded_by = offset.step * sqrtf(queries.dim) * (0.51f / Offset::kFineLevels);
    const float slack =
        length * (2 * rounded_by + 4 * batch_.rounding() * (length + 2 * offset.length));

    const bool is_l2 = queries.metric == Metric::kL2;
    const float weight = is_l2 ? 2 : queries.is_cosine ? rsqrtf(offset.squares + added) : 1;
    const bool is_bounded = length + offset.length < kLongestBounded && weight < 0x1p50f;
    terms().rows[column] = {!real ? NAN : is_l2 ? added - slack : weight, -weight * scale};
    const float doubt = fmaf(batch_.rounding() * offset.length, offset.length, slack);
    GroupTerms group{is_bounded ? weight * length : INFINITY,
                     queries.is_cosine ? doubt * weight * weight + 2 * batch_.rounding() : 0};
    if (!real) group = {};
    for (const int lanes : {1, 8, 16}) {
      group = {fmaxf(group.of_error, __shfl_xor_sync(kAllLanes, group.of_error, lanes)),
               fmaxf(group.of_length, __shfl_xor_sync(kAllLanes, group.of_length, lanes))};
    }
    if (row_of_column(column) % kGroupRows == 0)
      terms().groups[row_of_column(column) / kGroupRows] = group;
  }

  const IntegerBatch& batch_;
  int first_row_;
  int rows_;
  uint32_t looked_up_;
  float scale_;
};

}  // namespace torchpq::cuda
