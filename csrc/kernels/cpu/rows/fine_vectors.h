// Reads the vectors to refine by as floats.h reads an array.
#pragma once

#include "kernels/cpu/scalar_rows.h"
#include "kernels/search.h"

namespace torchpq::TORCHPQ_SET {

struct ScaledHalves {
  const Float16* values;
  float scale;

  ScaledHalves operator+(int64_t count) const { return {values + count, scale}; }
};

inline F32 load_floats(ScaledHalves row, int64_t count) {
  return first_lanes(load_floats(row.values, count) * row.scale, count);
}

// In this namespace, so that with_rows is found by its argument.
struct StoredFineVectors : FineVectors {};

template <class Body>
void with_rows(const StoredFineVectors& stored, const Body& body) {
  const auto rows_of = [&]<class Row, class Value>(const Value* values) {
    body([values, scales = stored.scales, dim = stored.dim](int64_t row) {
      return Row{values + row * dim, scales[row]};
    });
  };
  if (stored.bits == 8) {
    rows_of.template operator()<ScalarRow<8>>(static_cast<const uint8_t*>(stored.values));
  } else {
    rows_of.template operator()<ScaledHalves>(static_cast<const Float16*>(stored.values));
  }
}

}  // namespace torchpq::TORCHPQ_SET
