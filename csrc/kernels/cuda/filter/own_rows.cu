// Counts and gathers the rows that pass each query's own conditions. A warp keeps a run of rows and
// goes through many queries, so that each column is read from memory once.
#include "kernels/cuda/filter/row_run.cuh"
#include "kernels/cuda/filter/steps.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kQueriesTogether = 8 * kWarp;

// Most filters that pass few rows ask for an equal value, such as a tenant. A bitmap of the hashes
// of a run's values rules most queries out, 32 at a time.
class Sketch {
 public:
  __device__ Sketch(const RowTest& test, const RowRun& run)
      : test_(test), applies_(test.test == Test::kEqual && !test.is_float) {
    if (!applies_) return;
    __syncwarp();
    for (int i = lane_id(); i < kBits / 32; i += kWarp) words()[i] = 0;
    __syncwarp();
    for (const uint32_t row : run.rows) {
      const uint32_t bit = bit_of(__ldg(static_cast<const int64_t*>(test.column) + row));
      atomicOr(words() + bit / 32, 1u << bit % 32);
    }
    __syncwarp();
  }

  __device__ bool may_pass(int query) const {
    if (!applies_) return true;
    const uint32_t bit = bit_of(*test_.values_of<int64_t>(query));
    return words()[bit / 32] >> bit % 32 & 1;
  }

 private:
  static constexpr int kHashBits = 14, kBits = 1 << kHashBits;

  __device__ static uint32_t bit_of(int64_t value) {
    return static_cast<uint32_t>(value * 0x9e3779b97f4a7c15ull >> (64 - kHashBits));
  }
  __device__ static uint32_t* words() {
    __shared__ uint32_t of_warp[kWarps][kBits / 32];
    return of_warp[warp_id()];
  }

  const RowTest& test_;
  bool applies_;
};

// A warp's passing rows of one list, on their way to their queries' candidates. Many share the wait
// for their places.
class Gatherer {
 public:
  static constexpr unsigned kMostOfRun = kWarp;  // rows that lie denser are quicker to scan

  __device__ Gatherer(const Candidates& gathered, int list) : gathered_(gathered), list_(list) {}

  __device__ void add(const RowRun& run, uint32_t chosen, unsigned query) {
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, chosen != 0)) != 0;
         chosen &= chosen - 1) {
      uint32_t row = 0;
      for (int i = 0; i < RowRun::kPerLane; ++i)
        row = (chosen & -chosen) == 1u << i ? run.rows[i] : row;
      if (chosen != 0) queue()[count_ + __popc(lanes & ((1u << lane_id()) - 1))] = {query, row};
      count_ += __popc(lanes);
      if (count_ > kRoom - kWarp) flush();
    }
  }

  __device__ void flush() {
    __syncwarp();
    for (int i = lane_id(); i < count_; i += kWarp) {
      const auto [query, row] = queue()[i];
      const unsigned place = atomicAdd(gathered_.count(query), 1);
      if (place < gathered_.capacity) gathered_.of(query)[place] = {static_cast<int>(row), list_};
    }
    count_ = 0;
    __syncwarp();
  }

 private:
  static constexpr int kRoom = 2 * kWarp;

  __device__ static uint2* queue() {
    __shared__ uint2 of_warp[kWarps][kRoom];
    return of_warp[warp_id()];
  }

  const Candidates& gathered_;
  int list_;
  int count_ = 0;
};

// Goes through the queries of the lanes that are `wanted`.
__device__ void count_run(const Problem& problem, const Census& census, const RowRun& run, int list,
                          int lane_query, bool wanted, Gatherer& gatherer) {
  const Conditions& all = problem.conditions;
  const unsigned gathering = __ballot_sync(kAllLanes, wanted && problem.has_gathered(lane_query));
  const unsigned counting = census.passing ? __ballot_sync(kAllLanes, wanted) : gathering;
  unsigned own_total = 0;
#pragma unroll 1
  for (unsigned lanes = counting; lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1, query = lane_query - lane_id() + lane;
    const uint32_t counted = all.first(census.counted).passing(query, run.rows, run.alive);
    const unsigned total = RowRun::count(counted);
    if (lane == lane_id()) own_total = total;
    if (total > 0 && total <= Gatherer::kMostOfRun && (gathering >> lane & 1))
      gatherer.add(run, all.after(census.counted).passing(query, run.rows, counted), query);
  }
  if (own_total > Gatherer::kMostOfRun && (gathering >> lane_id() & 1))
    atomicMax(problem.gathered.count(lane_query), Candidates::kOverflowed);
  if (own_total > 0 && census.passing != nullptr)
    atomicAdd(census.passing + lane_query * problem.lists.count + list, own_total);
}

// `parts` blocks share a list. Its units of work are runs by groups of queries.
__global__ void __launch_bounds__(kWarps* kWarp, 8)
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
    Gatherer gatherer(problem.gathered, list);
#pragma unroll
    for (int i = 0; i < kQueriesTogether / kWarp; ++i) {
      if (wanted >> i & 1 && !sketch.may_pass(lane_query + i * kWarp)) wanted ^= 1 << i;
    }
#pragma unroll 1
    for (int query = lane_query; __any_sync(kAllLanes, wanted != 0); query += kWarp, wanted /= 2)
      count_run(problem, census, run, list, query, wanted % 2 == 1, gatherer);
    gatherer.flush();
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
