// Chooses between the exact scan and the bounded scan, and sizes the latter.
#pragma once

#include <optional>

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

// The bounded scan multiplies vectors in steps of four 16-byte chunks.
constexpr int kStepBytes = 64, kStepWords = kStepBytes / 4;
constexpr int kStageSteps = 4;       // that a lane holds in registers at once
constexpr int kOperandVectors = 64;  // that a warpgroup, four warps, multiplies with a tile
constexpr int kMostTileRows = 256, kMostLightRows = 128;
constexpr int kMostSlots = 2048;
constexpr int kMostRescoreThreads = 512;

constexpr int kQueryTileThreads = 4 * kWarpgroup;
constexpr int kQueriesAtOnce = 128, kQueryGranule = 32, kMostTileQueries = 1024;
constexpr int kQueuedHits = 128;  // a warp
constexpr int kSliceSteps = 2, kSweepRows = kQueryTileThreads, kMostSlicedQueries = 64;
constexpr int kHitQueueBytes = kQueryTileThreads / kWarp * kQueuedHits * sizeof(uint32_t);

// Within a step of a query, word 4i + t lies at 4t + i, so that lane t of a tensor-core operand
// loads its four words at once.
constexpr int place_in_step(int word) { return word % 4 * 4 + word / 4; }

// What one kind of row costs, in cycles of one multiprocessor.
struct RowCosts {
  double exact_row;    // a row in the exact scan
  double exact_list;   // entering a list there
  double rescore_row;  // a scattered row
  double decode_row;   // a row in the bounded scan
  int64_t steps;
  bool vector_per_pair = true;  // or one a query, which its pairs share
  int64_t table_bytes = 0;      // that decoding gathers from
  int64_t adc_bytes = 0;   // of the table that the exact scan builds on entering a list, if any
  double adc_cycles = 0;   // to build it
  double measure_row = 0;  // a row's length, where the bounded scan needs them all first
  int step_price = 1;      // in native products
};

// One pass of the bounded scan. Its work comes in items of some of a list's rows by some of its
// pairs.
struct Pass {
  int shift;  // one row in 2^shift is seen
  int item_rows;
  int item_pairs;
  int row_granule, pair_granule;  // a list is cut at multiples of these
};

// The launch of row_tile_pass.cuh.
struct RowTiles {
  int rows;
  int threads;
  int blocks;
  int shared_bytes;
  bool is_light = false;  // with the registers for three warpgroups
};

// The launch of query_tile_pass.cuh or sliced_pass.cuh, which makes the full pass unless `capacity`
// is 0.
struct QueryTiles {
  int capacity;  // queries
  int blocks;
  int table_offset;  // in shared memory; 0 if the table stays in global memory
  int shared_bytes;
  int slice_bytes = 0;  // unless the table is whole
};

struct Rescoring {
  double cycles;  // a query
  bool by_table;  // with the exact scan's scorer
};

struct BoundedPlan {
  int steps;
  bool vector_per_pair;
  RowTiles row_tiles[2];  // for each pass
  QueryTiles query_tiles;
  Pass passes[2];   // the full pass, and the sample pass that comes before it
  int sample_rank;  // the place in the sample that becomes the threshold
  int slots;
  int capacity;  // candidates a query
  Rescoring rescoring;
  int64_t batch;  // queries that share the scratch memory
  double cycles;
};

// A launch keeps every multiprocessor waiting.
inline double launch_cycles(const Device& device) { return 6000.0 * device.processors; }

// Whether a scan is long enough to hide a precaution against hard data. Tests that force the
// scans for batches take them all.
inline bool affords(double cycles, double precaution) {
  const ScanChoice choice = scan_choice();
  return choice == ScanChoice::kFastest ? cycles >= 25 * precaution : choice != ScanChoice::kExact;
}

double exact_scan_cycles(const Problem& problem, const RowCosts& costs);

// Empty where the bounded scan does not fit, or would take longer than `rival_cycles`.
std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles);

}  // namespace torchpq::cuda
