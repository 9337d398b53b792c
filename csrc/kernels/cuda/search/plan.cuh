// Chooses between the exact scan and the bounded scan, and sizes the latter.
#pragma once

#include <optional>

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

// The bounded scan multiplies vectors in steps of four 16-byte chunks.
constexpr int kStepBytes = 64;
constexpr int kTileQueries = 64;  // that a warpgroup, four warps, multiplies at once
constexpr int kWarpgroup = 4 * kWarp;
constexpr int kMostTileRows = 256;
constexpr int kMostSlots = 256;
constexpr int kMostRescoreThreads = 512;

// A decoded row has two more chunks, for a bound's row term.
constexpr int kTermChunks = 2;

// What one kind of row costs, in cycles of one multiprocessor.
struct RowCosts {
  double exact_row;    // a row in the exact scan
  double exact_list;   // entering a list there
  double rescore_row;  // a scattered row
  double decode_row;   // a row in the bounded scan
  int64_t steps;
  bool vector_per_pair;
};

// One pass of the bounded scan. Its work comes in items of some of a list's rows by some of its
// pairs.
struct Pass {
  int shift;  // one row in 2^shift is seen
  int item_rows;
  int item_pairs;
};

struct BoundedPlan {
  int steps;
  bool vector_per_pair;
  int threads;
  int blocks;
  int tile_rows;
  int shared_bytes;
  Pass passes[2];   // the full pass, and the sample pass that comes before it
  int sample_rank;  // the place in the sample that becomes the threshold
  int slots;
  int capacity;           // candidates a query
  double rescore_cycles;  // a query
  int64_t batch;          // queries that share the scratch memory
};

// A launch keeps every multiprocessor waiting.
inline double launch_cycles(const Device& device) { return 6000.0 * device.processors; }

double exact_scan_cycles(const Problem& problem, const RowCosts& costs);

// Empty where the bounded scan does not fit, or would take longer than `rival_cycles`.
std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles);

}  // namespace torchpq::cuda
