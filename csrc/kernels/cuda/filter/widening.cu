// Chooses the lists of a search that widens. Each query ranks all lists, and goes down its ranking
// until enough rows have passed.
//
// Where queries have conditions of their own, rows are counted in rounds, so that a filter that
// passes much is tested on few lists: first on twice nprobe, then on as many as that share
// suggests, and then on all.
#include "kernels/cuda/filter/ranking.cuh"
#include "kernels/cuda/filter/steps.cuh"
#include "kernels/cuda/rows/point_tiles.cuh"
#include "kernels/cuda/search/arena.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kRounds = 3;

// Where a query stands between rounds. It starts as zeros.
struct Standing {
  Key least_end;    // of its best nprobe lists
  Key counted_end;  // of the lists whose rows are counted
  int64_t wanted;   // rows that must pass
  bool is_done;
};

struct Walk {
  Problem problem;
  Lists whole;
  Condition exclusion;
  Metric metric;
  const unsigned* shared_passing;
  const Grade* grades;  // (queries, lists)

  unsigned* own_passing;  // of the Census, like the next
  uint8_t* rounds;
  Standing* standings;  // null without rounds

  int64_t* probes;  // the results
  float* probe_scores;
  int* probe_counts;

  __device__ int lists() const { return static_cast<int>(whole.count); }
  __device__ int64_t place(int list) const { return int64_t{blockIdx.x} * lists() + list; }
  __device__ Ranking ranking() const { return {grades + place(0), lists()}; }
  __device__ unsigned held(int list) const { return whole.rows_of(list).size(); }

  __device__ unsigned passing(int list) const {
    if (own_passing != nullptr) return own_passing[place(list)];
    return shared_passing != nullptr ? shared_passing[list] : held(list);
  }

  // By the whole block, like the next three.
  __device__ Key end_of_best(int64_t count) const {
    return count >= lists() ? Ranking::kAll : ranking().end_at(count, [](int) { return 1; });
  }

  __device__ int64_t budget(Key least_end) const {
    const int64_t rows = ranking().weigh(least_end, [&](int list) { return held(list); });
    if (rows >= problem.results.k + exclusion.width) return rows;
    const auto* ids = static_cast<const int64_t*>(exclusion.values) +
                      (exclusion.is_shared ? 0 : blockIdx.x * exclusion.width);
    int64_t barred = 0;
    for (int64_t i = threadIdx.x; i < exclusion.width; i += blockDim.x) barred += ids[i] >= 0;
    return max(rows, problem.results.k + sum_through_thread(barred).total);
  }

  // Of the lists in which `wanted` rows will pass, if `passed` did in those up to `end`. The best
  // lists tend to be the longest, so it goes by their rows.
  __device__ Key likely_end(Key end, int64_t passed, int64_t wanted) const {
    const auto weight = [&](int list) { return held(list); };
    const float rows = 1.25f * ranking().weigh(end, weight) * wanted / passed;
    return rows < whole.rows ? max(end, ranking().end_at(static_cast<int64_t>(rows), weight))
                             : Ranking::kAll;
  }

  // Lists where nothing passes are left out.
  __device__ void write_probes(Key end) const {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    ranking().for_lists(0, end, [&](int list) {
      if (passing(list) == 0) return;
      const int64_t probe = place(atomicAdd(&count, 1));
      const float cost = cost_of_grade(grades[place(list)]);
      probes[probe] = list, probe_scores[probe] = metric == Metric::kL2 ? cost : 0.f - cost;
    });
    __syncthreads();
    for (int probe = count + threadIdx.x; probe < lists(); probe += blockDim.x)
      probes[place(probe)] = -1;
    if (threadIdx.x == 0) probe_counts[blockIdx.x] = count;
  }
};

// A block a query. It settles the probes, or marks the lists to be counted in `round`.
__global__ void __launch_bounds__(Ranking::kThreads)
    walk_kernel(const __grid_constant__ Walk walk, int round) {
  const Ranking ranking = walk.ranking();
  const auto passing = [&](int list) { return walk.passing(list); };
  Standing now = walk.standings != nullptr ? walk.standings[blockIdx.x] : Standing{};
  if (now.is_done) return;
  if (now.wanted == 0) {
    now.least_end = walk.end_of_best(walk.whole.nprobe);
    now.wanted = walk.budget(now.least_end);
  }

  bool takes_gathered = false;
  if (walk.standings != nullptr) {
    const int64_t rows = ranking.weigh(now.counted_end, passing);
    now.is_done = rows >= now.wanted || now.counted_end == Ranking::kAll;
    if (!now.is_done) {
      const Key begin = now.counted_end;
      now.counted_end = round == 1        ? walk.end_of_best(2 * walk.whole.nprobe + 8)
                        : round < kRounds ? walk.likely_end(begin, rows, now.wanted)
                                          : Ranking::kAll;
      ranking.for_lists(begin, now.counted_end, [&](int list) {
        walk.rounds[list * walk.problem.queries + blockIdx.x] = round;
      });
    }
    if (threadIdx.x == 0) walk.standings[blockIdx.x] = now;
    if (!now.is_done) return;

    // Its gathered rows are the right ones only if it probes all lists.
    takes_gathered = __syncthreads_and(walk.problem.has_gathered(blockIdx.x) && rows < now.wanted);
    if (threadIdx.x == 0 && !takes_gathered && walk.problem.gathered.counts != nullptr)
      *walk.problem.gathered.count(blockIdx.x) = Candidates::kOverflowed;
  }
  walk.write_probes(takes_gathered ? 0 : max(now.least_end, ranking.end_at(now.wanted, passing)));
}

}  // namespace

void widen(CudaContext& context, Problem& problem, const Widening& widening) {
  const Search& args = widening.search;
  const int64_t lists = narrow_size(problem.lists.count, "the number of lists"),
                pairs = problem.queries * lists;
  const bool has_rounds = widening.counted > 0;
  const Metric metric = args.metric == Metric::kCosine ? Metric::kIp : args.metric;
  Walk walk{problem, widening.whole, args.filter.exclusion, metric, widening.passing};
  walk.whole.nprobe = std::min(walk.whole.nprobe, lists);
  walk.grades = grade_all(context, {args.queries, args.count, metric, {lists}, {1}},
                          {{args.filter.centroids, Dtype::kFloat32}, widening.dim});
  char* zeroed_end = nullptr;
  Arena::allocate(context, [&](Arena& arena) {
    if (has_rounds) {
      arena.take(walk.own_passing, pairs);
      arena.take(walk.rounds, pairs);
      arena.take(walk.standings, problem.queries);
      zeroed_end = arena.next();
    }
    arena.take(walk.probes, pairs);
    arena.take(walk.probe_scores, pairs);
    arena.take(walk.probe_counts, problem.queries);
  });

  tally("widened");
  if (has_rounds) {
    zero(context, walk.own_passing, zeroed_end - reinterpret_cast<char*>(walk.own_passing));
    for (int round = 1; round <= kRounds; ++round) {
      launch(context, walk_kernel, {problem.queries, Ranking::kThreads}, walk, round);
      take_census(context, problem, {walk.own_passing, walk.rounds, widening.counted}, round);
    }
  }
  launch(context, walk_kernel, {problem.queries, Ranking::kThreads}, walk, kRounds + 1);
  Lists& chosen = problem.lists;
  chosen.least_probes = std::max<int64_t>(walk.whole.nprobe, 1), chosen.nprobe = lists;
  chosen.probes = walk.probes, chosen.probe_scores = walk.probe_scores;
  chosen.probe_counts = walk.probe_counts;
}

}  // namespace torchpq::cuda
