// Reads a row of scalar codes as floats.h reads an array.
#pragma once

#include "kernels/cpu/floats.h"

namespace torchpq::TORCHPQ_SET {

template <int bits>
struct ScalarRow {
  const uint8_t* codes;
  float scale;

  // With 4 bits, by an even number of values.
  ScalarRow operator+(int64_t values) const { return {codes + values * bits / 8, scale}; }
};

constexpr int byte_of_nibble(int lane) { return lane / 2; }

// Zero from lane `count` on.
inline F32 first_lanes(F32 values, int64_t count) {
  return count >= kLanes ? values : lane_numbers() < static_cast<uint32_t>(count) ? values : F32{};
}

template <int bits>
F32 load_floats(ScalarRow<bits> row, int64_t count = kLanes) {
  Vector<int8_t, kLanes> bytes{};
  std::memcpy(&bytes, row.codes,
              count >= kLanes ? kLanes * bits / 8 : ceil_div<int64_t>(count * bits, 8));
  if constexpr (bits == 4) bytes = shuffle<byte_of_nibble>(bytes, bytes);
  const I32 wide = from_int8(bytes);
  const I32 is_high = (std::bit_cast<I32>(lane_numbers()) & 1) != 0;
  const I32 integers = bits == 8 ? wide : (is_high ? wide : wide << 28 >> 24) >> 4;
  // The lanes past the end may hold a padding nibble, or zero times an infinite scale.
  return first_lanes(to_float(integers) * row.scale, count);
}

// Calls body(row_at), where row_at(row) gives a ScalarRow.
template <class Body>
void with_rows(const ScalarCodes& stored, const Body& body) {
  const auto rows_of = [codes = stored.codes, scales = stored.scales,
                        bytes = stored.format.bytes()](auto bits) {
    return [=](int64_t row) {
      return ScalarRow<decltype(bits)::value>{codes + row * bytes, scales[row]};
    };
  };
  if (stored.format.bits == 8) {
    body(rows_of(Constant<8>{}));
  } else {
    body(rows_of(Constant<4>{}));
  }
}

}  // namespace torchpq::TORCHPQ_SET
