// Counts and gathers the rows that pass each query's own conditions. A warp keeps a run of rows and
// goes through many queries, so that each column is read from memory once.
#include "kernels/cuda/filter/row_run.cuh"
#include "kernels/cuda/filter/steps.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kQueriesTogether = 8 * kWarp;

// Most filters that pass few rows ask for an equal value, such as a tenant. A bitmap of the hashes
// of a run's values rules most queries out, 32 at a time, and the values stay in registers for
// the others.
class Sketch {
 public:
  const bool applies;

  __device__ Sketch(const RowTest& test, const RowRun& run)
      : applies(test.test == Test::kEqual && !test.is_float), test_(test) {
    if (!applies) return;
    __syncwarp();
    for (int i = lane_id(); i < kBits / 32; i += kWarp) words()[i] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < RowRun::kPerLane; ++i) {
      values_[i] = __ldg(static_cast<const int64_t*>(test.column) + run.rows[i]);
      atomicOr(words() + hash_of(values_[i]) / 32, 1u << hash_of(values_[i]) % 32);
    }
    __syncwarp();
  }

  __device__ int64_t value_for(int query) const { return *test_.values_of<int64_t>(query); }
  __device__ static bool may_have(int64_t value) {
    return words()[hash_of(value) / 32] >> hash_of(value) % 32 & 1;
  }

  // A bit for each of the lane's rows.
  __device__ uint32_t rows_with(int64_t value) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < RowRun::kPerLane; ++i) bits |= values_[i] == value ? 1u << i : 0;
    return bits;
  }

 private:
  static constexpr int kHashBits = 14, kBits = 1 << kHashBits;

  __device__ static uint32_t hash_of(int64_t value) {
    return static_cast<uint32_t>(value * 0x9e3779b97f4a7c15ull >> (64 - kHashBits));
  }
  __device__ static uint32_t* words() {
    __shared__ uint32_t of_warp[kWarps][kBits / 32];
    return of_warp[warp_id()];
  }

  const RowTest& test_;
  int64_t values_[RowRun::kPerLane];
};

// Pairs of a query and a row of one list that may pass. A lane tests, counts and gathers each, so
// that many share the wait for memory.
class Suspects {
 public:
  static constexpr unsigned kMostOfRun = kWarp;  // rows that lie denser are quicker to scan

  __device__ Suspects(const Problem& problem, const Census& census, int list)
      : problem_(problem), census_(census), list_(list) {}

  // By the whole warp, like the next.
  __device__ void add(const RowRun& run, uint32_t chosen, unsigned query) {
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, chosen != 0)) != 0;
         chosen &= chosen - 1) {
      uint32_t row = 0;
      for (int i = 0; i < RowRun::kPerLane; ++i)
        row = (chosen & -chosen) == 1u << i ? run.rows[i] : row;
      if (chosen != 0) queue()[count_ + __popc(lanes & ((1u << lane_id()) - 1))] = {query, row};
      count_ += __popc(lanes);
    }
  }

  // Leaves room for a run's.
  __device__ void settle(bool is_last) {
    if (!is_last && count_ <= kRoom - kMostOfRun) return;
    const Conditions& all = problem_.conditions;
    const Candidates& gathered = problem_.gathered;
    __syncwarp();
#pragma unroll 1
    for (int i = lane_id(); i < count_; i += kWarp) {
      const auto [query, row] = queue()[i];
      int passed = 0;
#pragma unroll 1
      while (passed < all.count && all.tests[passed].passing(query, {row}) % 2 == 1) ++passed;
      if (passed >= census_.counted) count(query, 1);
      if (passed < all.count || gathered.counts == nullptr) continue;
      const unsigned place = atomicAdd(gathered.count(query), 1);
      if (place < gathered.capacity) gathered.of(query)[place] = {static_cast<int>(row), list_};
    }
    count_ = 0;
    __syncwarp();
  }

  __device__ void count(int query, unsigned rows) const {
    if (census_.passing != nullptr)
      atomicAdd(census_.passing + query * problem_.lists.count + list_, rows);
  }

 private:
  static constexpr unsigned kRoom = 3 * kWarp;

  __device__ static uint2* queue() {
    __shared__ uint2 of_warp[kWarps][kRoom];
    return of_warp[warp_id()];
  }

  const Problem& problem_;
  const Census& census_;
  int list_;
  unsigned count_ = 0;
};

// Goes through the queries of the lanes that are `wanted`.
__device__ void count_run(const Problem& problem, const Census& census, const RowRun& run,
                          const Sketch& sketch, int lane_query, bool wanted, Suspects& suspects) {
  const int64_t value = wanted && sketch.applies ? sketch.value_for(lane_query) : 0;
  const Conditions untested = problem.conditions.first(census.counted).after(sketch.applies);
  const bool gathers = wanted && problem.has_gathered(lane_query);
  wanted = (census.passing != nullptr ? wanted : gathers) &&
           (!sketch.applies || Sketch::may_have(value));
  const unsigned gathering = __ballot_sync(kAllLanes, gathers);
  unsigned own_total = 0;
#pragma unroll 1
  for (unsigned lanes = __ballot_sync(kAllLanes, wanted); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1, query = lane_query - lane_id() + lane;
    uint32_t chosen = run.alive;
    if (sketch.applies) chosen &= sketch.rows_with(__shfl_sync(kAllLanes, value, lane));
    const unsigned most = gathering >> lane & 1 ? Suspects::kMostOfRun : 0;
    unsigned total = RowRun::count(chosen);
    if (total > most / 4 && untested.count > 0) {
      chosen = untested.passing(query, run.rows, chosen);
      total = RowRun::count(chosen);
    }
    if (total <= most) {
      suspects.add(run, chosen, query);
      suspects.settle(false);
    } else if (lane == lane_id()) {
      own_total = total;
    }
  }
  if (own_total == 0) return;
  suspects.count(lane_query, own_total);
  if (gathers) atomicMax(problem.gathered.count(lane_query), Candidates::kOverflowed);
}

// `parts` blocks share a list. Its units of work are runs by groups of queries.
__global__ void __launch_bounds__(kWarps* kWarp, 5)
    census_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Census census,
                  int round, int parts) {
  const int list = blockIdx.x / parts, queries = static_cast<int>(problem.queries);
  const int groups = ceil_div(queries, kQueriesTogether);
  const RowRange rows = problem.lists.rows_of(list);
  for (int64_t unit = blockIdx.x % parts * kWarps + warp_id();
       unit < ceil_div<int64_t>(rows.size(), RowRun::kLength) * groups; unit += parts * kWarps) {
    const int lane_query = unit % groups * kQueriesTogether + lane_id();
    uint32_t wanted = 0;  // bit i: the lane's query in the i-th 32
#pragma unroll
    for (int i = 0; i < kQueriesTogether / kWarp; ++i) {
      const int query = lane_query + i * kWarp;
      wanted |= (query < queries && (census.rounds == nullptr ||
                                     census.rounds[int64_t{list} * queries + query] == round))
                << i;
    }
    if (!__any_sync(kAllLanes, wanted != 0)) continue;
    const RowRun run(problem.lists, problem.mask, rows.begin + unit / groups * RowRun::kLength,
                     rows.end);
    const Sketch sketch(problem.conditions.tests[0], run);
    Suspects suspects(problem, census, list);
#pragma unroll 1
    for (int query = lane_query; __any_sync(kAllLanes, wanted != 0); query += kWarp, wanted /= 2)
      count_run(problem, census, run, sketch, query, wanted % 2 == 1, suspects);
    suspects.settle(true);
  }
}

}  // namespace

void take_census(CudaContext& context, const Problem& problem, const Census& census, int round) {
  const Lists& lists = problem.lists;
  const double units = std::ceil(lists.mean_rows() / RowRun::kLength) *
                       ceil_div<int64_t>(problem.queries, kQueriesTogether);
  const int parts = static_cast<int>(
      std::clamp<double>(std::ceil(units / kWarps), 1, INT32_MAX / 8 / lists.count + 1));
  tally("census");
  launch(context, census_kernel, {lists.count * parts, kWarps * kWarp}, problem, census, round,
         parts);
}

}  // namespace torchpq::cuda
