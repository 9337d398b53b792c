// What all searches promise: the best k rows first, ties to the lowest row, and no row that is
// masked or scores NaN. Slots left over hold row -1 and the worst score: +inf for l2, -inf for ip,
// INT32_MAX for Hamming. A real row may score the worst score too, and precedes the empty slots.
#pragma once

#include "kernels/types.h"

namespace torchpq {

// A kernel is called with queries >= 1 and k >= 1; k may exceed rows, and rows may be 0.
template <class Score>
struct TopK {
  int64_t queries;
  int64_t rows;
  int64_t k;
  const bool* mask;  // (rows), or null to allow all
  Score* scores;     // (queries, k)
  int64_t* indices;  // (queries, k)

  // If not null, `ids` gets the entry of `row_ids` for each row found, and -1 for an empty slot.
  const int64_t* row_ids = nullptr;  // (rows)
  int64_t* ids = nullptr;            // (queries, k)
};

// Searches keep a score and a row in one 64-bit key.
constexpr int64_t kMaxSearchRows = (int64_t{1} << 32) - 1;

}  // namespace torchpq
