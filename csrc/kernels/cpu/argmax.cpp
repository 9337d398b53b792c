// The greatest value comes first. Only then is its place looked for, while the row is in cache.
#include "kernels/cpu/row_reduction.h"
#include "kernels/rowwise.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Like `greater`, but a NaN on either side wins.
// NOLINTNEXTLINE(misc-redundant-expression)
constexpr auto greater_or_nan = [](auto a, auto b) { return b != b ? b : greater(b, a); };

// Puts -inf in the lanes beyond `count`.
F32 padded(F32 values, int64_t count) {
  if (count >= kLanes) return values;
  return lane_numbers() < static_cast<uint32_t>(count) ? values : splat(-kInfinity);
}

template <class T>
F32 lane_maxima(const T* x, int64_t width) {
  F32 maxima = splat(-kInfinity);
  I32 magnitudes{};  // as integers, among which a NaN is the greatest
  for_each_vector(width, [&](int64_t i, auto lanes) {
    lead_stream(x, i);
    const F32 values = padded(load_floats(x + i, lanes), lanes);
    maxima = greater(maxima, values);
    magnitudes = greater(magnitudes, std::bit_cast<I32>(magnitude(values)));
  });
  return magnitudes > std::bit_cast<int32_t>(kInfinity) ? splat(kNan) : maxima;
}

template <class T>
float maximum(const T* x, int64_t width) {
  return reduce(lane_maxima(x, width), greater_or_nan);
}

double maximum(const double* x, int64_t width) {
  using Doubles = Vector<double>;
  Doubles maxima = x[0] - Doubles{};
  int64_t i = 0;
  for (; i + kLanesOf<Doubles> <= width; i += kLanesOf<Doubles>) {
    maxima = greater_or_nan(maxima, load<Doubles>(x + i));
  }
  double most = reduce(maxima, greater_or_nan);
  for (; i < width; ++i) most = greater_or_nan(most, x[i]);
  return most;
}

// The first place of `most`, which is the row's maximum or NaN. A lane beyond the row may match
// too, but never before one within it.
template <class T>
int64_t place_of(const T* x, int64_t width, float most) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const F32 values = load_floats(x + i, width - i);
    const LaneSet found =
        std::isnan(most) ? kAllLanes & ~at_most(values, values) : at_most(splat(most), values);
    if (found != 0) return i + std::countr_zero(found);
  }
  return 0;
}

int64_t place_of(const double* x, int64_t width, double most) {
  return std::find_if(x, x + width,
                      [=](double value) { return value == most || std::isnan(value); }) -
         x;
}

// Up to kLanes rows.
template <class T>
[[gnu::flatten]] void short_rows(const T* x, int64_t rows, int64_t width, int64_t* indices) {
  const F32 maxima = reduce_rows(
      x, rows, width, greater_or_nan, [&](F32 values) { return padded(values, width); },
      [&](const T* row) { return lane_maxima(row, width); });
  for (int64_t row = 0; row < rows; ++row)
    indices[row] = place_of(x + row * width, width, maxima[row]);
}

template <class T>
void long_rows(const CpuContext& context, const T* x, const Argmax& args) {
  reduce_in_pieces(
      context, args.rows, args.width,
      [&](int64_t first, int64_t count) { return maximum(x + first, count); },
      [&](int64_t row, auto maxima) {
        int64_t best = 0;
        for (int64_t i = 1; i < std::ssize(maxima) && !std::isnan(maxima[best]); ++i) {
          if (!(maxima[i] <= maxima[best])) best = i;
        }
        const int64_t first = best * kPieceWidth;
        args.indices[row] =
            first + place_of(x + row * args.width + first,
                             std::min(kPieceWidth, args.width - first), maxima[best]);
      });
}

}  // namespace

void argmax(const CpuContext& context, const Argmax& args) {
  constexpr int64_t kMaxShortWidth = 256;
  const int64_t width = args.width;
  const int64_t cycles = 8 + width / 4;
  with_type_or_double(args.x, [&]<class T>(const T* x) {
    if (width > kPieceWidth) return long_rows(context, x, args);
    if constexpr (!std::is_same_v<T, double>) {
      if (width <= kMaxShortWidth) {
        return for_each_item(context, ceil_div(args.rows, kLanes), kLanes * cycles,
                             [&](int64_t group) {
                               const int64_t row = group * kLanes;
                               short_rows(x + row * width, std::min(kLanes, args.rows - row), width,
                                          args.indices + row);
                             });
      }
    }
    for_each_item(context, args.rows, cycles, [&](int64_t row) {
      args.indices[row] = place_of(x + row * width, width, maximum(x + row * width, width));
    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
