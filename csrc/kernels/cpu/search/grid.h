// Rounds vectors to small integers, and knows how far that moves them.
#pragma once

#include "kernels/cpu/search/exact.h"
#include "kernels/cpu/search/word_tile.h"

namespace torchpq::TORCHPQ_SET {

// The bytes of one rounded value.
enum class Width : uint8_t { kInt8 = 1, kInt16 = 2 };

inline int64_t bytes_of(Width width) { return static_cast<int64_t>(width); }

// The largest magnitude of a rounded value: it fits its width, and a product of two rows fits
// int32.
inline float levels_for(Width width, int64_t dim) {
  const double fits_sum = std::floor(std::sqrt(INT32_MAX / static_cast<double>(dim + 4)));
  return static_cast<float>(std::min<double>(width == Width::kInt8 ? 127 : 8191, fits_sum));
}

// What brings values of magnitude up to `extent` to at most `levels`. NaN if they are not finite.
inline float scale_for(float extent, float levels) {
  return extent < kInfinity ? levels / std::max(extent, 0x1p-100F) : kNan;
}

inline void store_rounded(uint8_t* to, I32 values, Width width) {
  if (width == Width::kInt8) {
    store(to, __builtin_convertvector(values, Vector<int8_t, kLanes>));
  } else {
    store(to, __builtin_convertvector(values, Vector<int16_t, kLanes>));
  }
}

// The box around some rows, dimension by dimension. NaN values do not count. Each array is zero
// from `dim` to the end of its last vector.
struct Box {
  explicit Box(int64_t dim) : dim(dim), centre(dim), reach(dim) {}

  // From the least and greatest value of each dimension, padded likewise.
  void enclose(const float* low, const float* high) {
    F32 extents{};
    for (int64_t i = 0; i < dim; i += kLanes) {
      const F32 least = load<F32>(low + i);
      const F32 most = load<F32>(high + i);
      const F32 middle = least / 2 + most / 2;
      store(&centre[i], middle);
      store(&reach[i], greater(magnitude(least), magnitude(most)));
      extents = greater(lesser(greater(most - middle, middle - least), splat(kInfinity)), extents);
    }
    extent = reduce(extents, greater);
  }

  int64_t dim;
  Buffer<float> centre;
  Buffer<float> reach;  // the largest magnitude
  float extent = 0;     // the largest distance from the centre in any dimension
};

// How the rows of a tile were rounded: to whole numbers within `error`, as a Euclidean distance, of
// (row - box.centre) * scale, as float32 computes it.
struct Grid {
  const Box* box;
  float scale;
  float error;
};

// One thread's means of filling tiles.
class Rounder {
 public:
  explicit Rounder(int64_t row_bytes)
      : stride_(round_up(row_bytes, kPartBytes)), block_(kBlockRows * stride_) {
    std::fill_n(block_.data(), kBlockRows * stride_, 0);
  }
  virtual ~Rounder() = default;

  virtual Grid fill(Rows rows, WordTile& tile) = 0;

 protected:
  // round_row(row, to) writes the integers of a row, at most `row_bytes` of them.
  template <class RoundRow>
  void set_rows(Rows rows, WordTile& tile, const RoundRow& round_row) {
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      for (int64_t i = 0; i < std::min(kBlockRows, std::ssize(rows) - first); ++i) {
        round_row(rows[first + i], &block_[i * stride_]);
      }
      tile.set_block(first, block_.data(), stride_);
    }
  }

 private:
  int64_t stride_;
  Buffer<uint8_t> block_;  // (kBlockRows, stride)
};

class RoundableVectors : public Vectors {
 public:
  // The time that rounding takes, `once` and `per_row`.
  virtual Cycles rounding_cycles() const = 0;
  virtual void prepare_rounding(const CpuContext& /*context*/) {}
  virtual std::unique_ptr<Rounder> rounder(Width width) const = 0;

  // A stray row lies off the grid, and may not be given to a rounder.
  virtual bool has_strays() const { return false; }
  virtual bool is_stray(uint32_t /*row*/) const { return false; }
};

}  // namespace torchpq::TORCHPQ_SET
