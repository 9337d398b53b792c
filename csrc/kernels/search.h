// A search is rows x lists x selection: what is stored, which rows each query sees, and what is
// kept of them. Each device has one driver, and one file for each kind of row in its rows/.
#pragma once

#include "kernels/context.h"
#include "kernels/filter.h"
#include "kernels/types.h"

namespace torchpq {

// Rows. Vectors take float32 queries of their width, and Bits take bytes like their own.
// ScalarCodes are in types.h.

// They take no centroids.
struct Points {
  Floats values;  // (rows, dim)
  int64_t dim;    // >= 1
};

struct PqCodes {
  const uint8_t* codes;  // (rows, format.bytes())
  CodeFormat format;
  Codebook codebook;
};

// Only in a flat search, by kHamming.
struct Bits {
  const uint8_t* codes;  // (rows, bytes)
  int64_t bytes;         // >= 1
};

// The vectors to refine by, which a range search scans like rows. One stands for centre + scale *
// value, whatever its list. They take no centroids.
struct FineVectors {
  const void* values;  // (rows, dim): float16, or int8
  int bits;
  int64_t dim;          // >= 1
  const float* scales;  // (rows)
  const float* centre;  // (dim)
};

// Lists. The defaults are a flat search: one list of all rows, which every query probes.
//
// Lists may leave gaps and come in any order, but do not overlap. Probe -1 is skipped and a
// repeated probe counts once. Other probes outside the lists, and bounds outside 0 <= start <= end
// <= rows, throw on the CPU and are clamped on CUDA.
struct Lists {
  int64_t rows;  // may be 0, as may count and nprobe
  int64_t count = 1;
  int64_t nprobe = 1;
  const int64_t* probes = nullptr;  // (queries, nprobe)
  const int64_t* starts = nullptr;  // (count)
  const int64_t* ends = nullptr;    // (count)
  // (count, dim), or null. A row stands for its centroid plus itself: by l2 it scores |(query -
  // centroid) - row|^2, and kCosine divides by |centroid + row|.
  const float* centroids = nullptr;
  // (queries, nprobe), or null: the float32 score of each probe's centroid, by kIp for kCosine.
  const float* probe_scores = nullptr;

  constexpr bool flat() const { return starts == nullptr; }

  Lists from_query(int64_t query) const {
    Lists later = *this;
    if (probes != nullptr) later.probes += query * nprobe;
    if (probe_scores != nullptr) later.probe_scores += query * nprobe;
    return later;
  }
};

// Selection: the best k rows first, ties to the lowest row, and no row that is masked or scores
// NaN. Slots left over hold row -1 and the worst score: +inf for l2, INT32_MAX for Hamming and
// else -inf. A real row may score the worst score too, and precedes the empty slots.
struct TopK {
  int64_t k;                   // >= 1, and may exceed the rows
  void* scores;                // (queries, k): float, or int32 for kHamming
  int64_t* indices;            // (queries, k)
  const bool* mask = nullptr;  // (rows), or null to allow all
  bool sorted = true;          // false, for Bits: the same rows in row order, empty slots last

  // If not null, `ids` gets the entry of `row_ids` for each row found, and -1 for an empty slot.
  const int64_t* row_ids = nullptr;  // (rows)
  int64_t* ids = nullptr;            // (queries, k)

  // If not null, the search selects nothing. It counts the rows that it could return and that score
  // a query's threshold or better.
  int64_t* counts = nullptr;          // (queries)
  const float* thresholds = nullptr;  // (queries), also for kHamming
};

struct Search {
  const void* queries;
  int64_t count;  // of queries, >= 1
  Metric metric;
  Lists lists;
  TopK top;
  Filter filter{};
};

// A score and a row share one 64-bit key.
constexpr int64_t kMaxSearchRows = (int64_t{1} << 32) - 1;

void search(CpuContext& context, const Search& args, const Points& rows);
void search(CpuContext& context, const Search& args, const PqCodes& rows);
void search(CpuContext& context, const Search& args, const ScalarCodes& rows);
void search(CpuContext& context, const Search& args, const Bits& rows);
void search(CpuContext& context, const Search& args, const FineVectors& rows);
void search(CudaContext& context, const Search& args, const Points& rows);
void search(CudaContext& context, const Search& args, const PqCodes& rows);
void search(CudaContext& context, const Search& args, const ScalarCodes& rows);
void search(CudaContext& context, const Search& args, const Bits& rows);
void search(CudaContext& context, const Search& args, const FineVectors& rows);

// A second stage: the best k of each query's own candidates, by vectors that are more precise than
// the rows that were searched. A vector is scored like a row of a list whose centroid is the
// centre.
struct Refinement {
  FineVectors vectors;
  const float* queries;  // (count, vectors.dim)
  int64_t count = 0;     // >= 1
  Metric metric;
  int64_t rows;
  // (count, each): distinct rows. Any that is out of range is skipped.
  const int64_t* candidates = nullptr;
  int64_t each = 0;  // may be 0
  TopK top{};        // with no mask
};

void refine(CpuContext& context, const Refinement& args);
void refine(CudaContext& context, const Refinement& args);

}  // namespace torchpq
