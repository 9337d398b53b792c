// Squares are summed in the precision of the result. Where that overflows or may have lost small
// terms, the values are read again, scaled.
#include <functional>

#include "kernels/cpu/row_reduction.h"
#include "kernels/rowwise.h"

namespace torchpq::TORCHPQ_SET {
namespace {

template <class T>
using Norm = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Sums of squares below this are suspect, and these scales bring suspect values into range.
template <class Real>
constexpr Real kSmallSum = std::is_same_v<Real, float> ? 0x1p-80 : 0x1p-900;
template <class Real>
constexpr Real kRescale = std::is_same_v<Real, float> ? 0x1p90 : 0x1p600;

// A sum of squares, as the squares of values times `scale`.
struct Squares {
  double sum;
  double scale;
};

template <class T>
F32 lane_squares(const T* x, int64_t width, auto scaled) {
  const auto add_squares = [&](F32& sums, int64_t i, auto... lanes) {
    const F32 values = scaled(load_floats(x + i, lanes...));
    sums = multiply_add(values, values, sums);
  };
  F32 even{};
  F32 odd{};
  int64_t i = 0;
  // Two vectors a turn: with one, the loop is so short that its address decides its speed.
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    lead_stream(x, i);
    add_squares(even, i);
    add_squares(odd, i + kLanes);
  }
  if (i < width) lead_stream(x, i);
  if (i + kLanes <= width) {
    add_squares(even, i);
    if (i + kLanes < width) add_squares(odd, i + kLanes, width - i - kLanes);
  } else if (i < width) {
    add_squares(even, i, width - i);
  }
  return even + odd;
}

template <class T>
float sum_of_squares(const T* x, int64_t width, float scale) {
  return reduce(lane_squares(x, width, [=](F32 values) { return values * scale; }), plus);
}

double sum_of_squares(const double* x, int64_t width, double scale) {
  using Doubles = Vector<double>;
  Doubles sums{};
  int64_t i = 0;
  for (; i + kLanesOf<Doubles> <= width; i += kLanesOf<Doubles>) {
    const Doubles values = load<Doubles>(x + i) * scale;
    sums += values * values;
  }
  double sum = reduce(sums, plus);
  for (; i < width; ++i) sum += (x[i] * scale) * (x[i] * scale);
  return sum;
}

// The sum must leave room for adding many like it.
template <class Real>
constexpr Real kLargeSum = std::is_same_v<Real, float> ? 0x1p127 : 0x1p960;

template <class T>
Squares squares_of(const T* x, int64_t width) {
  using Real = Norm<T>;
  const Real sum = sum_of_squares(x, width, Real{1});
  if (!(sum < kSmallSum<Real> || sum > kLargeSum<Real>)) return {sum, 1};
  const Real scale = sum < 1 ? kRescale<Real> : 1 / kRescale<Real>;
  return {sum_of_squares(x, width, scale), scale};
}

// On the smallest scale among them, which is that of the largest values.
Squares total_of(std::span<const Squares> pieces) {
  Squares total{0, std::ranges::min(pieces, {}, &Squares::scale).scale};
  for (const Squares& piece : pieces) {
    const double ratio = total.scale / piece.scale;
    total.sum += piece.sum * ratio * ratio;
  }
  return total;
}

double norm_of(Squares squares, bool squared) {
  return squared ? squares.sum / squares.scale / squares.scale
                 : std::sqrt(squares.sum) / squares.scale;
}

// Up to kLanes rows.
template <class T>
[[gnu::flatten]] void short_rows(const T* x, int64_t rows, int64_t width, bool squared,
                                 Norm<T>* norms) {
  LaneSet suspects = (LaneSet{1} << rows) - 1;
  if constexpr (!std::is_same_v<T, double>) {
    const F32 sums = reduce_rows(
        x, rows, width, plus, [](F32 values) { return values * values; },
        [&](const T* row) { return lane_squares(row, width, std::identity{}); });
    store_first(norms, squared ? sums : square_root(sums), rows);
    suspects &= at_most(sums, splat(kSmallSum<float>)) | at_most(splat(kLargeSum<float>), sums);
  }
  for (; suspects != 0; suspects &= suspects - 1) {
    const int row = std::countr_zero(suspects);
    norms[row] = static_cast<Norm<T>>(norm_of(squares_of(x + row * width, width), squared));
  }
}

}  // namespace

void l2norm(const CpuContext& context, const L2norm& args) {
  with_type_or_double(args.x, [&]<class T>(const T* x) {
    auto* norms = static_cast<Norm<T>*>(args.norms);
    if (args.width > kPieceWidth) {
      reduce_in_pieces(
          context, args.rows, args.width,
          [&](int64_t first, int64_t count) { return squares_of(x + first, count); },
          [&](int64_t row, std::span<const Squares> pieces) {
            norms[row] = static_cast<Norm<T>>(norm_of(total_of(pieces), args.squared));
          });
      return;
    }
    for_each_item(context, ceil_div(args.rows, kLanes), kLanes * (4 + args.width / 4),
                  [&](int64_t group) {
                    const int64_t row = group * kLanes;
                    short_rows(x + row * args.width, std::min(kLanes, args.rows - row), args.width,
                               args.squared, norms + row);
                  });
  });
}

void normalize(const CpuContext& context, const Normalize& args) {
  for_each_item(context, args.rows, 40 + args.width, [&](int64_t row) {
    const float* x = args.x + row * args.width;
    float* unit = args.unit + row * args.width;
    const Squares squares = squares_of(x, args.width);
    const auto scale = static_cast<float>(squares.scale);
    const auto length = static_cast<float>(squares.sum == 0 ? 1 : std::sqrt(squares.sum));
    for_each_vector(args.width, [&](int64_t i, auto lanes) {
      store_first(unit + i, load_floats(x + i, lanes) * scale / length, lanes);
    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
