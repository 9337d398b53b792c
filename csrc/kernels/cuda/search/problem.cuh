// A search with the kind of row left out: which rows each query sees, and where results go.
#pragma once

#include "kernels/cuda/filter/conditions.cuh"
#include "kernels/cuda/search/candidates.cuh"
#include "kernels/cuda/search/sorting.cuh"
#include "kernels/search.h"

namespace torchpq::cuda {

struct RowRange {
  int64_t begin, end;

  __device__ int64_t size() const { return end - begin; }
};

// The contract's lists, with its clamping. Their bounds are of positions, which are the rows
// themselves unless a filter has picked some.
struct Lists : torchpq::Lists {
  const uint32_t* picks = nullptr;  // (rows): the row at each position

  // The bounded scan makes each zone of a flat search's queries a list of all rows.
  const uint8_t* zones = nullptr;  // (queries)

  // A search that widens has room for every list among each query's probes, which are distinct.
  const int* probe_counts = nullptr;  // (queries): the rest are -1
  int64_t least_probes = 0;

  constexpr double mean_rows() const {
    return static_cast<double>(rows) / std::max<int64_t>(count, 1);
  }

  constexpr bool is_grouped() const { return !flat() || zones != nullptr; }
  constexpr bool is_widened() const { return probe_counts != nullptr; }

  // To plan by. However far a search widens, about as many rows pass as these lists hold.
  constexpr int64_t usual_probes() const {
    return is_widened() ? least_probes : std::min(nprobe, count);
  }

  __device__ int probes_of(int64_t query) const {
    return is_widened() ? probe_counts[query] : static_cast<int>(nprobe);
  }

  __device__ uint32_t row_at(uint32_t position) const { return picks ? picks[position] : position; }

  // The list of pair `query * nprobe + probe`, or -1 for none.
  __device__ int probed(int64_t pair) const {
    if (flat()) return zones != nullptr ? zones[pair] : 0;
    return static_cast<int>(max(int64_t{-1}, min(probes[pair], count - 1)));
  }

  __device__ RowRange rows_of(int64_t list) const {
    if (flat()) return {0, ends != nullptr ? *ends : rows};  // which copies.cuh may give it
    const int64_t begin = max(int64_t{0}, min(starts[list], rows));
    return {begin, max(begin, min(ends[list], rows))};
  }
};

class Results {
 public:
  Results(const TopK& top, Metric metric)
      : k(top.counts ? 1 : top.k),
        counts(top.counts),
        thresholds_(top.thresholds),
        metric_(metric == Metric::kCosine ? Metric::kIp : metric),
        scores_(static_cast<uint32_t*>(top.scores)),
        indices_(top.indices),
        row_ids_(top.row_ids),
        ids_(top.ids) {}

  // Fills places [begin, end) of a query from sorted keys, then with empty slots.
  __device__ void write(int64_t query, int64_t begin, int64_t end, SortedKeys best) const {
    for (int64_t i = threadIdx.x; i < end - begin; i += blockDim.x) {
      const Key key = best.at(i);
      scores_[query * k + begin + i] = key != kNoKey ? score_bits(grade_of(key)) : worst_bits();
      indices_[query * k + begin + i] = key != kNoKey ? int64_t{row_of(key)} : -1;
      if (ids_) ids_[query * k + begin + i] = key != kNoKey ? row_ids_[row_of(key)] : -1;
    }
  }

  // The key that write() put in a place; kNoKey for an empty slot.
  __device__ Key read(int64_t query, int64_t place) const {
    const int64_t row = indices_[query * k + place];
    const uint32_t bits = scores_[query * k + place];
    const float score = __uint_as_float(bits);
    const Grade grade =
        metric_ == Metric::kHamming ? bits : grade_of_cost(metric_ == Metric::kIp ? -score : score);
    return row < 0 ? kNoKey : make_key(grade, static_cast<uint32_t>(row));
  }

  // The grades below this one reach a query's threshold.
  __device__ Grade first_uncounted(int64_t query) const {
    const float threshold = thresholds_[query];
    if (isnan(threshold)) return 0;
    if (metric_ != Metric::kHamming)
      return grade_of_cost(metric_ == Metric::kIp ? -threshold : threshold) + 1;
    return threshold < 0 ? 0 : static_cast<Grade>(fminf(threshold, 0x1p31f)) + 1;
  }

  int64_t k;
  int64_t* counts;  // if not null, all that is wanted

 private:
  __device__ uint32_t score_bits(Grade grade) const {
    if (metric_ == Metric::kHamming) return grade;
    const float cost = cost_of_grade(grade);
    return __float_as_uint(metric_ == Metric::kIp ? 0.f - cost : cost);
  }

  __device__ uint32_t worst_bits() const {
    if (metric_ == Metric::kHamming) return INT32_MAX;
    return __float_as_uint(metric_ == Metric::kIp ? -INFINITY : INFINITY);
  }

  const float* thresholds_;
  Metric metric_;
  uint32_t* scores_;
  int64_t* indices_;
  const int64_t* row_ids_;
  int64_t* ids_;
};

struct Problem {
  int64_t queries;
  Lists lists;
  const bool* mask;
  Results results;
  Conditions conditions{};  // that the mask and the picks leave to be tested
  Candidates gathered{};    // all that a query may find, unless its count exceeds the capacity
  int64_t first_query = 0;  // among those of `conditions` and `gathered`

  // At most `most` queries, from `first` on. Results keep their places.
  Problem batch(int64_t first, int64_t most) const {
    Problem part = *this;
    part.queries = std::min(most, queries - first), part.first_query += first;
    static_cast<torchpq::Lists&>(part.lists) = lists.from_query(first);
    if (lists.is_widened()) part.lists.probe_counts += first;
    if (lists.zones != nullptr) part.lists.zones += first;
    return part;
  }

  __device__ bool allows(int64_t row) const { return mask == nullptr || mask[row]; }
  __device__ bool passes(int64_t query, uint32_t row) const {
    return conditions.pass(first_query + query, row);
  }

  // The scans may then skip the query, or write anything for it.
  __device__ bool has_gathered(int64_t query) const {
    return gathered.counts != nullptr && *gathered.count(first_query + query) <= gathered.capacity;
  }
};

// What the host code of a search has in hand.
struct Job {
  CudaContext& context;
  Device device;
  Problem problem;
};

// Which queries to search: all of the problem's, or a list whose length only the device knows.
struct QueryList {
  int64_t* queries = nullptr;
  unsigned* count = nullptr;

  __device__ void append(int64_t query) const { queries[atomicAdd(count, 1)] = query; }
};

// A scorer gives the exact grades of rows; each thread owns a copy. It replaces these defaults, and
// adds grade(query, list, row, rows). A whole warp calls that with a row in each lane, of which
// the first `rows` count. One that needs enter() can rescore only a flat search.
struct Scorer {
  static constexpr int kUnroll = 1;
  static constexpr int kResidentBlocks = 2;  // of the exact scan, which limits registers

  __host__ __device__ int shared_bytes() const { return 0; }
  __device__ void open() {}
  __device__ void use_shared_from(int /*byte*/) {}
  __device__ void send_for(uint32_t /*row*/) const {}

  // By the whole block, before rows of one list.
  __device__ void prefetch(RowRange) const {}
  __device__ void enter(int64_t /*query*/, int /*list*/, bool /*new_query*/) {}
};

// Groups of `lanes` lanes take the first `rows` lanes' rows in turn: score(holder) is that of lane
// `holder`'s row, summed over the group. Each lane gets its own row's.
template <class Score>
__device__ auto share_rows(int rows, int lanes, const Score& score) {
  const int groups = shift_down(kWarp, lanes);
  decltype(score(0)) own = 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += groups) {
    const auto found = score(first + shift_down(lane_id(), lanes));
    const auto routed = __shfl_sync(kAllLanes, found, (lane_id() - first) * lanes);
    if (lane_id() >= first) own = routed;
  }
  return own;
}

}  // namespace torchpq::cuda
