// Vectors as wide as the instruction set that this file is being compiled for. They are the
// compiler's own, so arithmetic, comparisons and ?: work lane by lane.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace torchpq::TORCHPQ_SET {

constexpr int64_t kVectorBytes = TORCHPQ_VECTOR_BYTES;
constexpr int64_t kLanes = kVectorBytes / 4;

template <class T, int64_t lanes = kVectorBytes / sizeof(T)>
using Vector [[gnu::vector_size(lanes * sizeof(T))]] = T;

using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U64 = Vector<uint64_t>;
using U32 = Vector<uint32_t>;
using U16 = Vector<uint16_t>;
using U8 = Vector<uint8_t>;

// The bits of kLanes 16-bit floats.
using Halves = Vector<uint16_t, kLanes>;

using Bytes = Vector<uint8_t, kLanes>;

// Bit i speaks of lane i.
using LaneSet = uint32_t;
constexpr LaneSet kAllLanes = (LaneSet{1} << kLanes) - 1;

template <class V>
V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

}  // namespace torchpq::TORCHPQ_SET
