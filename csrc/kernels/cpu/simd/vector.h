// The vector operations that are written once, over those of an instruction set.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#if TORCHPQ_VECTOR_BYTES == 64
#include "kernels/cpu/simd/avx512.h"
#elif TORCHPQ_VECTOR_BYTES == 32
#include "kernels/cpu/simd/avx2.h"
#else
#include "kernels/cpu/simd/portable.h"
#endif

namespace torchpq::TORCHPQ_SET {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <int64_t value>
using Constant = std::integral_constant<int64_t, value>;

// Calls body(Constant<value>) if `value` is among `known`, else body(value): one loop, compiled
// with its common sizes as constants.
template <int64_t... known, class Body>
void with_constant(int64_t value, const Body& body) {
  if (!((value == known && (body(Constant<known>{}), true)) || ...)) body(value);
}

// Calls body(Constant<0>) to body(Constant<count - 1>), so that small arrays stay in registers.
template <int64_t count, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int64_t... i>(std::integer_sequence<int64_t, i...>) __attribute__((always_inline)) {
    (body(Constant<i>{}), ...);
  }(std::make_integer_sequence<int64_t, count>{});
}

template <class V>
constexpr int64_t kLanesOf = sizeof(V) / sizeof(V{}[0]);

inline F32 splat(float value) { return value - F32{}; }
inline I32 splat(int32_t value) { return value - I32{}; }

// 0, 1, 2, ...
inline U32 lane_numbers() {
  U32 numbers{};
  unrolled<kLanes>([&](auto lane) { numbers[lane()] = lane; });
  return numbers;
}

inline F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }
inline I32 to_int(F32 values) { return __builtin_convertvector(values, I32); }

// Where a is NaN, these give b.
constexpr auto lesser = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto greater = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

inline F32 magnitude(F32 values) {
  return std::bit_cast<F32>(std::bit_cast<I32>(values) & INT32_MAX);
}

inline F32 square_root(F32 values) {
  for (int64_t lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// The nearest whole numbers within [-limit, limit], which must be below 2**22. Never NaN.
inline F32 round_within(F32 values, float limit) {
  constexpr float kNoFraction = 0x1.8p23F;
  return (lesser(greater(values, splat(-limit)), splat(limit)) + kNoFraction) - kNoFraction;
}

// Lane i of the result is lane source(i) of a and b laid end to end.
template <auto source, class V>
V shuffle(V a, V b) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){source(lane)...});
#endif
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Combines all lanes, in a fixed tree.
template <class V, class Combine>
auto reduce(V values, Combine combine) {
  if constexpr (kLanesOf<V> == 2) {
    return combine(values[0], values[1]);
  } else {
    // Lane by lane: a cast to two halves would make GCC keep the caller's sum in memory.
    return [&]<int... lane>(std::integer_sequence<int, lane...>) {
      using Half = Vector<std::remove_cvref_t<decltype(values[0])>, sizeof...(lane)>;
      return reduce(combine(Half{values[lane]...}, Half{values[lane + sizeof...(lane)]...}),
                    combine);
    }(std::make_integer_sequence<int, kLanesOf<V> / 2>{});
  }
}

constexpr int even_lane(int lane) { return 2 * lane; }
constexpr int odd_lane(int lane) { return 2 * lane + 1; }

// Lays `count` vectors end to end and combines each run of `count` lanes into one. By default,
// then, lane i of the result combines all of vector_of(i), for a few operations each.
template <int64_t count = kLanes, class VectorOf, class Combine>
[[gnu::always_inline]] inline auto reduce_each(const VectorOf& vector_of, Combine combine,
                                               int64_t first = 0) {
  if constexpr (count == 1) {
    return vector_of(first);
  } else {
    const auto a = reduce_each<count / 2>(vector_of, combine, first);
    const auto b = reduce_each<count / 2>(vector_of, combine, first + count / 2);
    return combine(shuffle<even_lane>(a, b), shuffle<odd_lane>(a, b));
  }
}

// Writes the chosen lanes side by side and returns their end. May write a whole vector.
template <class V>
uint32_t* append_lanes(uint32_t* to, V values, LaneSet lanes) {
  for (; lanes != 0; lanes &= lanes - 1) *to++ = values[std::countr_zero(lanes)];
  return to;
}

// Lane i is lane places[i] of the vectors at `from`, laid end to end.
template <class V, class Places>
V gather_lanes(const V* from, Places places) {
  V values{};
  unrolled<kLanes>([&](auto i) { values[i()] = from[places[i()] / kLanes][places[i()] % kLanes]; });
  return values;
}

// Writes the lanes up to `pivot` to `low`, the others to `high`, and returns how many are low. May
// write a whole vector to each.
template <class V>
int64_t part_lanes(V values, uint64_t pivot, uint64_t* low, uint64_t* high) {
  int64_t lows = 0;
  unrolled<kLanesOf<V>>([&](auto lane) {
    low[lows] = high[lane - lows] = values[lane()];
    lows += values[lane()] <= pivot;
  });
  return lows;
}

}  // namespace torchpq::TORCHPQ_SET
