// Chooses the lists of a search that widens. Each query ranks all lists, and goes down its ranking
// until enough rows have passed.
//
// Where queries have conditions of their own, rows are counted in rounds, so that a filter that
// passes much is tested on few lists: first on twice nprobe, then on as many as that share
// suggests, and then on all.
#include "kernels/cuda/filter/steps.cuh"
#include "kernels/cuda/search/arena.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRounds = 3;

struct Walk {
  Problem problem;
  Lists whole;
  Condition exclusion;
  const int64_t* ranked;       // (queries, lists)
  const float* ranked_scores;  // (queries, lists)
  const unsigned* shared_passing;

  unsigned* own_passing;  // of the Census, like the next
  uint8_t* rounds;
  int* counted_lists;  // (queries), zeroed: how many of the ranking have counts; -1 when done

  int64_t* probes;  // the results
  float* probe_scores;
  int* probe_counts;

  __device__ int lists() const { return static_cast<int>(whole.count); }
  __device__ int64_t place(int rank) const { return int64_t{blockIdx.x} * lists() + rank; }
  __device__ int64_t pair(int64_t list) const { return list * problem.queries + blockIdx.x; }

  __device__ int64_t passing(int64_t list) const {
    if (list < 0) return 0;  // its score is NaN
    if (own_passing != nullptr) return own_passing[pair(list)];
    return shared_passing != nullptr ? shared_passing[list] : whole.rows_of(list).size();
  }

  // By the whole block, like the next two.
  __device__ int64_t budget() const {
    int64_t held = 0, barred = 0;
    for (int rank = threadIdx.x; rank < whole.nprobe; rank += blockDim.x)
      held += ranked[place(rank)] < 0 ? 0 : whole.rows_of(ranked[place(rank)]).size();
    held = sum_through_thread(held).total;
    if (held >= problem.results.k + exclusion.width) return held;
    const auto* ids = static_cast<const int64_t*>(exclusion.values) +
                      (exclusion.is_shared ? 0 : blockIdx.x * exclusion.width);
    for (int64_t i = threadIdx.x; i < exclusion.width; i += blockDim.x) barred += ids[i] >= 0;
    return max(held, problem.results.k + sum_through_thread(barred).total);
  }

  struct Progress {
    int64_t rows = 0;  // that pass
    int probes = 0;
  };

  // Writes the probes among the first `known` of the ranking, less the lists where nothing passes.
  __device__ Progress go_through(int known, int64_t wanted) const {
    constexpr int64_t kList = int64_t{1} << 40;  // so that one sum counts both lists and rows
    Progress progress;
    for (int first = 0; first < known && (first < whole.nprobe || progress.rows < wanted);
         first += blockDim.x) {
      const int rank = first + threadIdx.x;
      const int64_t list = rank < known ? ranked[place(rank)] : -1, rows = passing(list);
      const auto [through, total] = sum_through_thread(rows > 0 ? kList + rows : 0);
      const bool is_probed =
          rows > 0 && (rank < whole.nprobe || progress.rows + through % kList - rows < wanted);
      if (is_probed) {
        const int64_t probe = place(progress.probes + through / kList - 1);
        probes[probe] = list;
        probe_scores[probe] = ranked_scores[place(rank)];
      }
      progress = {progress.rows + total % kList, progress.probes + __syncthreads_count(is_probed)};
    }
    return progress;
  }

  // Scoring gathered rows pays only if they lie far apart, and is right only if none is unwanted.
  __device__ void finish(Progress progress, int64_t wanted) const {
    const Candidates& gathered = problem.gathered;
    const bool takes_gathered = problem.has_gathered(blockIdx.x) && progress.rows < wanted &&
                                repays_gathering(progress.rows, progress.probes * whole.mean_rows());
    const int kept = takes_gathered ? 0 : progress.probes;
    __syncthreads();
    for (int rank = kept + threadIdx.x; rank < lists(); rank += blockDim.x) probes[place(rank)] = -1;
    if (threadIdx.x > 0) return;
    probe_counts[blockIdx.x] = kept;
    if (counted_lists != nullptr) counted_lists[blockIdx.x] = -1;
    if (gathered.counts != nullptr && !takes_gathered)
      *gathered.count(blockIdx.x) = Candidates::kOverflowed;
  }
};

// A block a query. It settles the probes, or marks the lists to be counted in `round`.
__global__ void __launch_bounds__(kThreads) walk_kernel(const __grid_constant__ Walk walk, int round) {
  const int lists = walk.lists();
  const int known = walk.counted_lists == nullptr ? lists : walk.counted_lists[blockIdx.x];
  if (known < 0) return;
  const int64_t wanted = walk.budget();
  const Walk::Progress progress = walk.go_through(known, wanted);
  if (known == lists || progress.rows >= wanted) return walk.finish(progress, wanted);

  const float guess = known == 0 ? 2.f * walk.whole.nprobe : 1.25f * known * wanted / progress.rows;
  const int next = round < kRounds ? static_cast<int>(fminf(guess + 8, lists)) : lists;
  for (int rank = known + threadIdx.x; rank < next; rank += blockDim.x) {
    const int64_t list = walk.ranked[walk.place(rank)];
    if (list >= 0) walk.rounds[walk.pair(list)] = round;
  }
  if (threadIdx.x == 0) walk.counted_lists[blockIdx.x] = next;
}

}  // namespace

void widen(CudaContext& context, Problem& problem, const Widening& widening) {
  const Search& args = widening.search;
  const int64_t lists = narrow_size(problem.lists.count, "the number of lists"),
                pairs = problem.queries * lists;
  const bool has_rounds = widening.counted > 0;
  Walk walk{problem, widening.whole, args.filter.exclusion, nullptr, nullptr, widening.passing};
  walk.whole.nprobe = std::min(walk.whole.nprobe, lists);
  TopK ranking{lists};
  float* scores = nullptr;
  char* zeroed_end = nullptr;
  Arena::allocate(context, [&](Arena& arena) {
    if (has_rounds) {
      arena.take(walk.own_passing, pairs);
      arena.take(walk.rounds, pairs);
      arena.take(walk.counted_lists, problem.queries);
      zeroed_end = arena.next();
    }
    arena.take(ranking.indices, pairs);
    arena.take(scores, pairs);
    arena.take(walk.probes, pairs);
    arena.take(walk.probe_scores, pairs);
    arena.take(walk.probe_counts, problem.queries);
  });
  ranking.scores = scores, walk.ranked = ranking.indices, walk.ranked_scores = scores;
  const Metric metric = args.metric == Metric::kCosine ? Metric::kIp : args.metric;
  search(context, {args.queries, args.count, metric, {lists}, ranking},
         Points{{args.filter.centroids, Dtype::kFloat32}, widening.dim});

  tally("widened");
  if (has_rounds) {
    zero(context, walk.own_passing, zeroed_end - reinterpret_cast<char*>(walk.own_passing));
    for (int round = 1; round <= kRounds; ++round) {
      launch(context, walk_kernel, {problem.queries, kThreads}, walk, round);
      take_census(context, problem, {walk.own_passing, walk.rounds, widening.counted}, round);
    }
  }
  launch(context, walk_kernel, {problem.queries, kThreads}, walk, kRounds + 1);
  Lists& chosen = problem.lists;
  chosen.least_probes = std::max<int64_t>(walk.whole.nprobe, 1), chosen.nprobe = lists;
  chosen.probes = walk.probes, chosen.probe_scores = walk.probe_scores;
  chosen.probe_counts = walk.probe_counts;
}

}  // namespace torchpq::cuda
