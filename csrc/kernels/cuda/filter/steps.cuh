// What turns a filtered search into a Problem. filter.cu puts these steps together.
#pragma once

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

// shared_rows.cu: conditions that all queries share are tested once for each row.

// The problem's mask, less the rows that fail.
void mask_rows(CudaContext& context, Problem& problem, Conditions shared);

// Narrows each list to the rows that pass the mask and `shared`, and drops the mask. Returns how
// many rows of each list pass the mask and the first `counted` conditions.
const unsigned* pick_rows(CudaContext& context, Problem& problem, Conditions shared, int counted);

// own_rows.cu: the other conditions are tested for each query.

struct Census {
  unsigned* passing;      // (queries, lists), zeroed; or null
  const uint8_t* rounds;  // (lists, queries): the round that counts each pair; or null for all
  int counted;            // of the problem's conditions
};

// Counts the passing rows of a round's pairs, and adds them to `problem.gathered`.
void take_census(CudaContext& context, const Problem& problem, const Census& census, int round);

// widening.cu

struct Widening {
  const Search& search;
  int64_t dim;
  Lists whole;              // before any rows were picked
  const unsigned* passing;  // (lists), or null if all rows pass or the queries differ
  int counted;              // of the problem's conditions
};

// Gives the problem its probes, by the rule of kernels/filter.h.
void widen(CudaContext& context, Problem& problem, const Widening& widening);

}  // namespace torchpq::cuda
