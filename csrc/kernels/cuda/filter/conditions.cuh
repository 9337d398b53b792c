// The conditions of a filter as kernels test them.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/filter.h"

namespace torchpq::cuda {

// A long set is a hash table with linear probing, at most half full.
struct RowTest : Condition {
  int* slots;  // (sets, 2^slot_bits): 1 + the place of a value, or 0. Null for a short set.
  int slot_bits;

  __device__ int64_t set_of(int64_t query) const { return is_shared ? 0 : query; }

  template <class T>
  __device__ const T* values_of(int64_t query) const {
    return static_cast<const T*>(values) + set_of(query) * width;
  }

  __device__ uint32_t first_slot(int64_t value) const {
    return static_cast<uint32_t>(value * 0x9e3779b97f4a7c15ull >> (64 - slot_bits));
  }
  __device__ uint32_t first_slot(float value) const {
    return first_slot(int64_t{__float_as_int(value + 0.f)});  // -0 equals 0
  }
  __device__ uint32_t next_slot(uint32_t slot) const {
    return (slot + 1) & ((1u << slot_bits) - 1);
  }

  // Bit i of the result: whether rows[i] passes.
  template <int kCount>
  __device__ uint32_t passing(int64_t query, const uint32_t (&rows)[kCount]) const {
    return is_float ? passing_as<float>(query, rows) : passing_as<int64_t>(query, rows);
  }

 private:
  template <class T, int kCount>
  __device__ uint32_t passing_as(int64_t query, const uint32_t (&rows)[kCount]) const {
    T held[kCount];
    for (int i = 0; i < kCount; ++i) held[i] = __ldg(static_cast<const T*>(column) + rows[i]);
    const auto where = [&](const auto& is_true) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits |= is_true(held[i]) ? 1u << i : 0;
      return bits;
    };
    const T* own = values_of<T>(query);
    if (test == Test::kIn || test == Test::kNotIn) {
      uint32_t found = 0;
      if (slots != nullptr) {
        found = where([&](T x) { return look_up(slots + (set_of(query) << slot_bits), own, x); });
      } else {
#pragma unroll 1
        for (int i = 0; i < width; ++i)
          found |= where([value = own[i]](T x) { return x == value; });
      }
      return test == Test::kIn ? found : ~found;
    }
    const T value = *own;
    if (test == Test::kEqual) return where([&](T x) { return x == value; });
    if (test == Test::kNotEqual) return where([&](T x) { return x != value; });
    if (test == Test::kLess) return where([&](T x) { return x < value; });
    if (test == Test::kAtMost) return where([&](T x) { return x <= value; });
    if (test == Test::kGreater) return where([&](T x) { return x > value; });
    if constexpr (std::is_integral_v<T>) {
      if (test == Test::kHasAll) return where([&](T x) { return (x & value) == value; });
      if (test == Test::kHasAny) return where([&](T x) { return (x & value) != 0; });
      if (test == Test::kHasNone) return where([&](T x) { return (x & value) == 0; });
    }
    return where([&](T x) { return x >= value; });
  }

  template <class T>
  __device__ bool look_up(const int* table, const T* set, T x) const {
#pragma unroll 1
    for (uint32_t slot = first_slot(x); table[slot] != 0; slot = next_slot(slot)) {
      if (set[table[slot] - 1] == x) return true;
    }
    return false;
  }
};

// A row must pass all of them.
struct Conditions {
  const RowTest* tests = nullptr;  // on the device
  int count = 0;

  constexpr Conditions first(int some) const { return {tests, some}; }
  constexpr Conditions after(int some) const { return {tests + some, count - some}; }

  // The bits of `alive` whose rows pass.
  template <int kCount>
  __device__ uint32_t passing(int64_t query, const uint32_t (&rows)[kCount], uint32_t alive) const {
#pragma unroll 1
    for (int i = 0; i < count && alive != 0; ++i) alive &= tests[i].passing(query, rows);
    return alive;
  }

  __device__ bool pass(int64_t query, uint32_t row) const { return passing(query, {row}, 1) != 0; }
};

// The bytes that one query's hash table takes.
int64_t table_bytes(const Condition& condition);

// Copies conditions to the device, and hashes their long sets.
Conditions prepare_conditions(CudaContext& context, std::span<const Condition> conditions,
                              int64_t queries);

}  // namespace torchpq::cuda
