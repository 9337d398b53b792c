// Reads float32, float16 and bfloat16 arrays as vectors of float32.
#pragma once

#include <array>

#include "kernels/cpu/simd/vector.h"
#include "kernels/types.h"

namespace torchpq::TORCHPQ_SET {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

// Calls body with the data as a pointer to its own type, which must not be float64.
template <class Body>
void with_type(Floats x, const Body& body) {
  if (x.dtype == Dtype::kFloat32) {
    body(static_cast<const float*>(x.data));
  } else if (x.dtype == Dtype::kFloat16) {
    body(static_cast<const Float16*>(x.data));
  } else {
    body(static_cast<const Bfloat16*>(x.data));
  }
}

// Reads min(count, kLanes) values; the other lanes are zero.
template <class T>
F32 load_floats(const T* from, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return count >= kLanes ? load<F32>(from) : load_first(from, count);
  } else {
    const Halves halves = count >= kLanes
                              ? load<Halves>(from)
                              : load_first(reinterpret_cast<const uint16_t*>(from), count);
    if constexpr (std::is_same_v<T, Float16>) return from_float16(halves);
    return std::bit_cast<F32>(__builtin_convertvector(halves, U32) << 16);
  }
}

// Writes min(count, kLanes) values.
inline void store_first(float* to, F32 values, int64_t count) {
  if (count >= kLanes) {
    store(to, values);
  } else {
    std::memcpy(to, &values, count * sizeof(float));
  }
}

// Calls body(first, lanes) for each vector of an array; `lanes` is kLanes for all but a short last.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, Constant<kLanes>{});
  if (first < count) body(first, count - first);
}

// Converts `count` values from `first` on. Writes zeros up to the end of the last vector.
inline void copy_floats(Floats x, int64_t first, int64_t count, float* to) {
  with_type(x, [&](const auto* from) {
    for_each_vector(
        count, [&](int64_t i, auto lanes) { store(to + i, load_floats(from + first + i, lanes)); });
  });
}

// Adds what a pair of values gives to a score.
template <Metric metric>
F32 add_term(F32 sum, F32 a, F32 b) {
  if constexpr (metric == Metric::kIp) return multiply_add(a, b, sum);
  return multiply_add(a - b, a - b, sum);
}

// Calls body with the metric as a compile-time constant.
template <class Body>
void with_metric(Metric metric, const Body& body) {
  if (metric == Metric::kL2) {
    body(std::integral_constant<Metric, Metric::kL2>{});
  } else {
    body(std::integral_constant<Metric, Metric::kIp>{});
  }
}

// The scores of `a` with `count` rows at once, so that their sums overlap. A Row is a pointer, or
// anything else that load_floats takes.
template <Metric metric, class Row, size_t count>
[[gnu::always_inline]] inline auto scores_of(const float* a, std::array<Row, count> rows,
                                             int64_t dim) {
  std::array<F32, count> sums{};
  for_each_vector(dim, [&](int64_t i, auto lanes) {
    const F32 values = load_floats(a + i, lanes);
    unrolled<count>([&](auto row) {
      sums[row] = add_term<metric>(sums[row], values, load_floats(rows[row] + i, lanes));
    });
  });
  std::array<float, count> scores;
  unrolled<count>([&](auto row) { scores[row] = reduce(sums[row], plus); });
  return scores;
}

template <Metric metric, class Row>
float score_of(const float* a, Row b, int64_t dim) {
  return scores_of<metric>(a, std::array{b}, dim)[0];
}

}  // namespace torchpq::TORCHPQ_SET
