#include "kernels/codec.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/scalar_rows.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Two's complement has one more level below zero than above.
F32 nearest_levels(F32 values, float top) {
  return lesser(round_within(values, top + 1), splat(top));
}

// NaN unless all are finite. `x` is zero to the end of its last vector, here and below.
float largest_magnitude(const float* x, int64_t dim) {
  F32 largest{};
  F32 zeros{};
  for (int64_t i = 0; i < dim; i += kLanes) {
    largest = greater(magnitude(load<F32>(x + i)), largest);
    zeros += load<F32>(x + i) * 0.0F;
  }
  return reduce(largest, greater) + reduce(zeros, plus);
}

// `unit` is the scale that clips nothing.
float best_clipping(const float* x, int64_t dim, float unit) {
  std::array<F32, SqEncode::kClippings> errors{};
  for (int64_t i = 0; i < dim; i += kLanes) {
    const F32 values = load<F32>(x + i) / unit;
    unrolled<SqEncode::kClippings>([&](auto j) {
      constexpr float kClipping = SqEncode::clipping(j);
      const F32 rounded = nearest_levels(values * (1 / kClipping), 7) * kClipping;
      errors[j] = add_term<Metric::kL2>(errors[j], values, rounded);
    });
  }
  std::array<float, SqEncode::kClippings> totals;
  std::ranges::transform(errors, totals.begin(), [](F32 own) { return reduce(own, plus); });
  return SqEncode::clipping(static_cast<int>(std::ranges::min_element(totals) - totals.begin()));
}

}  // namespace

void sq_encode(const CpuContext& context, const SqEncode& args) {
  const int64_t dim = args.format.m;
  const int bits = args.format.bits;
  const int64_t bytes = args.format.bytes();
  const float top = bits == 8 ? 127 : 7;
  for_each_range(context, args.rows, 20 + dim * (bits == 8 ? 1 : 4), [&](Range own) {
    const Buffer<float> x(dim);
    const Buffer<uint8_t> levels(dim + 1);
    for (int64_t row = own.begin; row < own.end; ++row) {
      uint8_t* codes = args.codes + row * bytes;
      copy_floats(args.x, row * dim, dim, x.data());
      float scale = largest_magnitude(x.data(), dim) / top;
      if (scale > 0 && bits == 4) scale *= best_clipping(x.data(), dim, scale);
      args.scales[row] = scale;
      if (!(scale > 0)) {
        std::fill_n(codes, bytes, 0);
        continue;
      }
      for (int64_t i = 0; i < dim; i += kLanes) {
        store(&levels[i], to_bytes(to_int(nearest_levels(load<F32>(&x[i]) / scale, top)) & 0xff));
      }
      levels[dim] = 0;
      if (bits == 8) {
        std::copy_n(levels.data(), bytes, codes);
      } else {
        const uint8_t* from = levels.data();
        for (int64_t i = 0; i < bytes; ++i) codes[i] = (from[2 * i] & 0xf) | from[2 * i + 1] << 4;
      }
    }
  });
}

void sq_decode(const CpuContext& context, const SqDecode& args) {
  const int64_t dim = args.stored.format.m;
  with_rows(args.stored, [&](const auto& row_at) {
    for_each_item(context, args.rows, 5 + dim / 4, [&](int64_t row) {
      const auto stored = row_at(row * args.step);
      for_each_vector(dim, [&](int64_t i, auto lanes) {
        store_first(args.decoded + row * dim + i, load_floats(stored + i, lanes), lanes);
      });
    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
