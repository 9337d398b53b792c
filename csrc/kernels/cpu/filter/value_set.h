// Finds a value among many.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace torchpq::TORCHPQ_SET {

// The size of a hash table. It is chained, so that building it takes no unpredictable branch.
struct SetShape {
  SetShape(int64_t count, int64_t buckets_per_value)
      : count(count),
        buckets(std::bit_ceil<uint64_t>(std::max<int64_t>(count * buckets_per_value, 2))) {}

  int64_t words() const { return static_cast<int64_t>(buckets) + count; }

  int64_t count;  // of values, below 2**32
  uint64_t buckets;
};

// A view of int64 or float values and their table. An entry is the place of a value, from 1 on.
template <class T>
class ValueSet {
 public:
  ValueSet(const T* values, SetShape shape, uint32_t* words)
      : values_(values),
        count_(shape.count),
        heads_(words),
        links_(words + shape.buckets),
        shift_(std::countl_zero(shape.buckets) + 1) {}

  void build() const {
    std::fill(heads_, links_, 0);
    for (int64_t i = 0; i < count_; ++i) {
      const T value = values_[i];
      // Padding would make one long chain.
      if (i > 0 && value == values_[i - 1]) continue;
      if constexpr (std::is_floating_point_v<T>) {
        if (std::isnan(value)) continue;
      }
      uint32_t& head = heads_[bucket_of(value)];
      const uint32_t first = head;
      if (values_[first - (first != 0)] == value && first != 0) continue;
      links_[i] = first;
      head = static_cast<uint32_t>(i + 1);
    }
  }

  // The same entry for equal values, or 0.
  uint32_t find(T value) const {
    uint32_t entry = heads_[bucket_of(value)];
    while (entry != 0 && values_[entry - 1] != value) entry = links_[entry - 1];
    return entry;
  }

 private:
  uint64_t bucket_of(T value) const {
    uint64_t bits = 0;
    if constexpr (std::is_floating_point_v<T>) {
      bits = std::bit_cast<uint32_t>(value + 0);  // The sum has only one zero.
    } else {
      bits = value;
    }
    return (bits ^ bits >> 32) * 0x9e3779b97f4a7c15 >> shift_;
  }

  const T* values_;
  int64_t count_;
  uint32_t* heads_;
  uint32_t* links_;
  int shift_;
};

}  // namespace torchpq::TORCHPQ_SET
