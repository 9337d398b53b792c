// A query rounded to bytes, and what its product with a row's integers says of the row's cost.
#pragma once

#include "kernels/cpu/rows/scalar/code_words.h"
#include "kernels/cpu/search/cosine.h"
#include "kernels/cpu/search/grid.h"

namespace torchpq::TORCHPQ_SET {

// Only vectors shorter than the first are bounded, so that no term overflows. Each length and error
// is raised by the second, which covers all that underflows.
constexpr float kLongest = 0x1p40F;
constexpr float kShortest = 0x1p-50F;

// Squared lengths that are shrunk by this allow for the rounding of an l2 score.
inline float square_shrinkage(int64_t dim) { return static_cast<float>(1 - 4 * sum_error(dim)); }

// Of kLanes rows.
struct RowTerms {
  F32 scale;
  F32 length;   // from above
  F32 inverse;  // for the cosine, of the length with the centroid
};

struct ByteQuery {
  // values(i, lanes) gives the query, for l2 less the centroid.
  template <int bits, class Values>
  void set(const CodeWords<bits>& layout, int64_t dim, bool l2, const Values& values,
           uint8_t* bytes) {
    constexpr float kLevels = CodeWords<bits>::kQueryLevels;
    F32 extent{};
    for_each_vector(
        dim, [&](int64_t i, auto lanes) { extent = greater(magnitude(values(i, lanes)), extent); });
    const float scale = scale_for(reduce(extent, greater), kLevels);
    F32 errors{};
    F32 squares{};
    F32 total{};
    std::fill(bytes + dim, bytes + layout.padded_dim(), 0);
    for_each_vector(dim, [&](int64_t i, auto lanes) {
      const F32 scaled = values(i, lanes) * scale;
      const F32 rounded = round_within(scaled, kLevels);
      errors = add_term<Metric::kL2>(errors, scaled, rounded);
      squares = multiply_add(scaled, scaled, squares);
      total += rounded;
      store(bytes + i, to_bytes(to_int(rounded) & 0xff));
    });
    layout.arrange(bytes);

    const auto rounding = static_cast<float>(sum_error(dim));
    const float own_length = std::sqrt(reduce(squares, plus)) / scale;
    const float error = std::sqrt(reduce(errors, plus)) / scale * (1 + rounding) +
                        2 * rounding * own_length + kShortest;
    const float weight = l2 ? -2 : -1;
    words = reinterpret_cast<const int32_t*>(bytes);
    start = -CodeWords<bits>::kZero * static_cast<int32_t>(reduce(total, plus));
    factor = weight / scale;
    slack = weight * error;
    length = own_length < kLongest ? own_length + kShortest : kNan;
    bias = std::isnan(length) ? kNan : l2 ? own_length * own_length * square_shrinkage(dim) : 0;
  }

  // At most the cost by l2 or ip, given the products with the rows' words. NaN for a long query.
  F32 cost(I32 products, F32 row_bias, const RowTerms& rows) const {
    const F32 rest = multiply_add(rows.length, splat(slack), row_bias + bias);
    return multiply_add(to_float(products + start) * rows.scale, splat(factor), rest);
  }

  const int32_t* words;
  int32_t start;  // takes back the offset of the rows' bytes
  float factor;
  float slack;
  float length;  // NaN if it is too long to bound
  float bias;
};

}  // namespace torchpq::TORCHPQ_SET
