// Chooses between the exact scan and the bounded scan, and sizes the latter.
#pragma once

#include <optional>

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

// The bounded scan multiplies vectors in steps of 64 bytes: 32 halves, or 512 bits.
constexpr int kStepBytes = 64;
constexpr int kTileRows = 32;          // rows that a warp multiplies at once
constexpr int kMostTileQueries = 128;  // queries that a block holds at once
constexpr int kQueryGranule = 32;
constexpr int kMostScanThreads = 256;
constexpr int kMostSlots = 256;
constexpr int kHitQueueBytes = 1280;  // a warp

// Bytes between queries in shared memory; the padding spreads them over the banks.
constexpr int query_pitch(int steps) { return steps * kStepBytes + 16; }

// What one kind of row costs, in cycles of one multiprocessor.
struct RowCosts {
  double exact_row;    // a row in the exact scan
  double exact_list;   // entering a list there
  double rescore_row;  // a scattered row
  double decode_step;  // one step of kTileRows rows in the bounded scan
  int64_t steps;
  int64_t table_bytes;  // what decoding reads, and would like in shared memory
  bool vector_per_pair;
};

struct BoundedPlan {
  int steps;
  bool vector_per_pair;
  int threads;
  int blocks;
  int tile_queries;
  bool table_in_shared;
  int shared_bytes;
  int chunk_rows;    // rows of one work item
  int sample_shift;  // the first pass sees one row in 2^sample_shift
  int sample_rank;   // and its sample_rank-th best becomes the threshold
  int slots;
  int capacity;  // candidates a query
  int expected_candidates;
  int64_t batch;  // queries that share the scratch memory
};

// A launch keeps every multiprocessor waiting.
inline double launch_cycles(const Device& device) { return 4500.0 * device.processors; }
double exact_scan_cycles(const Problem& problem, const RowCosts& costs);

// Empty where the bounded scan does not fit, or would take longer than `rival_cycles`.
std::optional<BoundedPlan> plan_bounded_scan(const Device& device, const Problem& problem,
                                             const RowCosts& costs, double rival_cycles);

}  // namespace torchpq::cuda
