// The scan of scalar codes as they are stored, on the int8 tensor cores. One pass gives each query
// a bound on every group of eight rows that it probes. The groups with the best bounds are then
// scored exactly, and after them any others that the k-th score does not rule out.
// docs/cuda-kernels.md derives the bound.
#pragma once

#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/search/float_queries.cuh"
#include "kernels/cuda/search/schedule.cuh"
#include "kernels/cuda/search/zones.cuh"

namespace torchpq::cuda {

constexpr int kGroupRows = 8;
constexpr int kStripRows = 64;  // a list is padded to whole strips, and a tile is one or two
constexpr int kMostIntegerThreads = 4 * kWarpgroup;

// Lengths up to this multiply and add up without overflow.
constexpr float kLongestBounded = 0x1p56f;

struct IntegerPlan {
  double cycles;
  int steps;
  int tile_rows;
  Grid grid;
  Pass pass;
  int first_groups;  // that a query scores first
  int step_groups;   // that it scores next, best first, while more than these are left
  int steps_on;      // how often; only conditions, which the bounds ignore, leave so many
  int later_groups;  // the most that it may score last
  int64_t batch;     // queries that share the scratch memory
  int64_t bounds;    // that they have room for
  int64_t items;     // likewise; any more are looked up as they are needed
};

// Empty where the scan does not fit, or would take longer than `rival_cycles`.
std::optional<IntegerPlan> plan_integer_scan(const Job& job, CodeFormat format,
                                             const RowCosts& costs, double rival_cycles);

// Returns the queries that are left to the exact scan.
QueryList integer_scan(const Job& job, const IntegerPlan& plan, const FloatQueries& queries,
                       const ScalarCodes& stored);

// A query within one list. The query, less the centre, is step * integers.
struct alignas(8) IntegerPair {
  int query;
  int first_bound;  // negative if the query is left to the exact scan
  float centroid_score;
  float step;
  float error;   // at least the distance to its rounding
  float length;  // at least its own
};

// A list's offset is its centroid less the centre. It is about step * (coarse + fine /
// kFineLevels), for two vectors of int8 that follow in memory, so that its product with a row needs
// no float.
struct alignas(16) Offset {
  static constexpr float kFineLevels = 254;

  float step;
  float squares;     // of the offset itself
  float length;      // at least its own
  float unused = 0;  // written too, as all 16 bytes are copied

  static constexpr int chunks(int steps) { return 1 + 2 * steps * kStepBytes / 16; }  // in all
};

// One batch of queries. 32 bits index all of its arrays.
struct IntegerBatch {
  Problem problem;
  int64_t first_query;
  FloatQueries queries;  // of the whole problem
  IntegerPlan plan;

  Grouping grouping;
  Zones zones;         // of the centroids
  uint32_t* vectors;   // (queries, steps, kStepWords)
  IntegerPair* pairs;  // (places)
  uint4* offsets;      // (lists, Offset::chunks)
  Item* items;
  Grade* bounds;  // a pool: no row of a group has a lower grade
  // (queries, nprobe + 1), as far as they are used: where each probe's bounds start, and the last
  // one's end
  int* first_bounds;

  QueryList unsettled;  // of all batches
  // Zeroed for each batch:
  unsigned long long *items_taken, *bounds_taken;
  unsigned* rescored;  // rows

  // Bounds the relative error of a float32 sum over a row, twice over.
  __device__ float rounding() const { return 0x1p-23f * static_cast<float>(queries.dim + 32); }

  // An l2 query is rounded relative to this, so that data far from the origin keeps its bits. Any
  // centre gives right answers. It is the leader of a zone, or else the median of three
  // centroids, which ignores one stray value.
  __device__ float centre(const float* leader, int dim) const {
    if (leader != nullptr) return leader[dim];
    if (queries.metric != Metric::kL2 || queries.centroids == nullptr) return 0;
    const auto of = [&](int64_t list) {
      return __ldg(queries.centroids + list * queries.dim + dim);
    };
    return median(of(0), of(problem.lists.count / 2), of(problem.lists.count - 1));
  }
};

// The three steps, in a file each.
void round_queries(CudaContext& context, const IntegerBatch& batch);
void bound_groups(CudaContext& context, const IntegerBatch& batch, const ScalarCodes& stored);
void settle_groups(const Job& job, const IntegerBatch& batch, const ScalarCodes& stored);

int64_t bounding_shared_bytes(int64_t steps, int tile_rows);
int64_t settling_shared_bytes(const IntegerPlan& plan, int k, int threads);

}  // namespace torchpq::cuda
