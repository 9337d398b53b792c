// The driver of every search: it groups queries by list, gives each list to the method that scans
// it fastest, shares the scans among threads and writes the results. A kind of row brings the
// methods.
#pragma once

#include <cstring>
#include <memory>
#include <span>

#include "kernels/cpu/search/leaders.h"
#include "kernels/cpu/threads.h"
#include "kernels/search.h"

namespace torchpq::TORCHPQ_SET {

// Scanners take rows in tiles of at most this many.
constexpr int64_t kTileRows = 1024;

inline Range rows_of(const Lists& lists, int64_t list) {
  return lists.flat() ? Range{0, lists.rows} : Range{lists.starts[list], lists.ends[list]};
}

// Where the rows lie, so that scattered ones can be fetched ahead.
struct RowMemory {
  void fetch(int64_t row) const {
    const char* first = static_cast<const char*>(data) + row * row_bytes;
    prefetch(first, row_bytes);
    __builtin_prefetch(first + row_bytes - 1);
    if (scales != nullptr) __builtin_prefetch(scales + row);
  }

  // In one list, such rows have one score.
  bool are_copies(int64_t a, int64_t b) const {
    const char* first = static_cast<const char*>(data) + a * row_bytes;
    const char* second = static_cast<const char*>(data) + b * row_bytes;
    return *first == *second && std::memcmp(first, second, row_bytes) == 0 &&
           (scales == nullptr || scales[a] == scales[b]);
  }

  const void* data;
  int64_t row_bytes;
  int64_t dim;  // of a float query
  const float* scales = nullptr;
};

// Some rows of one list, and some of the queries that probe it.
struct Scan {
  int64_t list;
  Range rows;
  int64_t step;  // above 1 for a sample: row i stands for row i * step
  const SharedRows* shared;
  const RowMemory* memory;
  int64_t first_query;                // of the batch; Leaders counts from here
  std::span<const uint32_t> queries;  // likewise
  int64_t turn;  // differs between scans that run at once, so they can avoid each other's queries
  const float* probe_scores;  // of each of `queries` with the list's centroid or NaN, or null
  int64_t next_row;           // where the next scan starts, for prefetching
  std::span<const uint32_t> listed;  // if any: rows that pass, in place of `rows`
  int64_t useful_copies;             // of any one row, or 0 if all count
};

// One thread's working memory for a method.
class Scanner {
 public:
  virtual ~Scanner() = default;

  // Offers every row that can be among a query's best, with its exact cost.
  virtual void run(const Scan& scan, Leaders& leaders) = 0;
};

constexpr double kForever = std::numeric_limits<double>::infinity();

// From this many queries on, it repays a method to lay a tile out for their chosen rows.
constexpr int64_t kQueriesToChoose = 8;

// A method's time in cycles. It decides speed only: all methods give the same bits.
struct Cycles {
  double once;
  double per_row;
  double per_query;
  double per_pair;
  // Above 0 for a method that takes queries in teams of at most this many, and pays `per_query`
  // again whenever a thread changes teams.
  int64_t team_size = 0;
  // In place of `per_pair`, for a method that can keep to the rows that meet a query's conditions.
  double per_chosen_row = kForever;

  double of(int64_t rows, int64_t queries) const {
    const auto row_count = static_cast<double>(rows);
    return row_count * per_row + static_cast<double>(queries) * (per_query + row_count * per_pair);
  }
};

// Of a method that cannot serve a call.
constexpr Cycles kNever{kForever, kForever, kForever, kForever};

class Method {
 public:
  virtual ~Method() = default;
  virtual const char* name() const = 0;
  virtual Cycles cycles() const = 0;

  bool serves() const { return cycles().once < kForever; }

  // Must precede the first scanner. Later calls write nothing, so any thread may make them.
  void make_ready(const CpuContext& context) {
    if (ready_) return;
    prepare(context);
    ready_ = true;
  }

  bool ready() const { return ready_; }
  virtual std::unique_ptr<Scanner> scanner() const = 0;

 private:
  virtual void prepare(const CpuContext& /*context*/) {}

  bool ready_ = false;
};

class Vectors;

// Writes the query's k results from slot `first` on.
void write_results(Leaders& leaders, int64_t query, TopK top, Metric metric, int64_t first);

// Some method must serve the call, and the first that does scores listed rows. A key's cost is the
// ordered bits of the l2 score or of the negated inner product or cosine, or the Hamming distance
// itself. With `vectors`, a search that widens may pool the rows of its lists.
void drive(const CpuContext& context, const Search& given, RowMemory memory,
           std::span<Method* const> methods, const Vectors* vectors = nullptr);

}  // namespace torchpq::TORCHPQ_SET
