#include "kernels/cuda/filter/filter.cuh"
#include "kernels/cuda/filter/steps.cuh"
#include "kernels/cuda/search/arena.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostGathered = 1 << 14, kMostGatheredResults = 2048;

// Scratch lasts until the op returns, so each batch takes over that of the one before.
class BatchContext final : public CudaContext {
 public:
  explicit BatchContext(CudaContext& outer) : outer_(outer) {}

  CUstream_st* stream() const override { return outer_.stream(); }
  void start_batch() { spare_.merge(taken_); }

 private:
  void* allocate(int64_t bytes) override {
    const auto fitting = spare_.lower_bound(bytes);
    if (fitting != spare_.end()) return taken_.insert(spare_.extract(fitting))->second;
    return taken_.emplace(bytes, outer_.scratch<char>(bytes))->second;
  }

  CudaContext& outer_;
  std::multimap<int64_t, void*> taken_, spare_;  // by size
};

template <class T>
T* advanced(T* data, int64_t bytes) {
  return data ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) + bytes) : nullptr;
}

// `count` queries from `first`. Its conditions are kept in `conditions`.
Search batch_of(const Search& all, int64_t width, int64_t first, int64_t count,
                std::vector<Condition>& conditions) {
  Search batch = all;
  batch.queries = advanced(all.queries, first * width * (all.metric == Metric::kHamming ? 1 : 4));
  batch.count = count;
  batch.lists = all.lists.from_query(first);
  TopK& top = batch.top;
  top.scores = advanced(top.scores, first * top.k * sizeof(float));
  top.indices = advanced(top.indices, first * top.k * sizeof(int64_t));
  top.ids = advanced(top.ids, first * top.k * sizeof(int64_t));
  top.counts = advanced(top.counts, first * sizeof(int64_t));
  top.thresholds = advanced(top.thresholds, first * sizeof(float));

  const auto skip = [&](Condition& condition) {
    const int64_t skipped = condition.is_shared ? 0 : all.filter.first_query + first;
    condition.values =
        advanced(condition.values, skipped * condition.width * (condition.is_float ? 4 : 8));
    condition.is_shared |= count == 1;
  };
  conditions.assign(all.filter.conditions.begin(), all.filter.conditions.end());
  std::ranges::for_each(conditions, skip);
  skip(batch.filter.exclusion);
  batch.filter.conditions = conditions, batch.filter.first_query = 0;
  return batch;
}

// The conditions that are tested once for each row come first, and the exclusion last. Only a
// search that widens, or probes each row once on average, gains by testing all rows.
struct Ordering {
  std::vector<Condition> all;
  int for_rows = 0;
  int counted;  // all but the exclusion

  explicit Ordering(const Search& args)
      : all(args.filter.conditions.begin(), args.filter.conditions.end()),
        counted(static_cast<int>(all.size())) {
    std::ranges::stable_sort(all, {}, [](const Condition& condition) {
      return std::pair(!condition.is_shared, condition.test != Test::kEqual);
    });
    if (args.filter.exclusion.width > 0) all.push_back(args.filter.exclusion);
    if (args.filter.centroids != nullptr || args.count * args.lists.nprobe >= args.lists.count)
      for_rows =
          static_cast<int>(std::ranges::find(all, false, &Condition::is_shared) - all.begin());
  }
};

// One block scores a query's gathered rows, so few queries gather few.
int gathering_capacity(const Search& args) {
  const Lists lists{args.lists};
  const double repaid = lists.rows / kRowsForGathered + kAlwaysGathered;
  const double most = std::min(repaid, 2 * lists.nprobe * lists.mean_rows() + args.top.k);
  return static_cast<int>(std::min<double>({most, 128.0 * args.count, kMostGathered}));
}

Problem filtered_problem(CudaContext& context, const Search& args, int64_t width, bool may_gather) {
  Problem problem = unfiltered_problem(args);
  const Lists whole = problem.lists;
  if (whole.rows == 0 || whole.count == 0) {
    problem.lists = {{0}};
    return problem;
  }
  const Ordering order(args);
  const Conditions all = prepare_conditions(context, order.all, args.count),
                   shared = all.first(order.for_rows);
  const int own_counted = std::max(order.counted - order.for_rows, 0);
  const bool widens = args.filter.centroids != nullptr;
  problem.conditions = all.after(order.for_rows);

  const unsigned* passing = nullptr;
  if (widens && (shared.count > 0 || problem.mask != nullptr))
    passing = pick_rows(context, problem, shared, std::min(order.counted, shared.count));
  else if (shared.count > 0)
    mask_rows(context, problem, shared);

  if (may_gather && own_counted > 0 && (widens || whole.flat()) && args.top.counts == nullptr &&
      whole.rows <= INT32_MAX && args.top.k <= kMostGatheredResults) {
    Candidates& gathered = problem.gathered;
    gathered.capacity = gathering_capacity(args);
    gathered.rows = context.scratch<Candidate>(args.count * gathered.capacity);
    gathered.counts = context.scratch<unsigned>(args.count * kCounterStride);
    zero(context, gathered.counts, args.count * kCounterStride * sizeof(unsigned));
    if (!widens) take_census(context, problem, {nullptr, nullptr, own_counted}, 0);
  }
  if (widens) widen(context, problem, {args, width, whole, passing, own_counted});
  return problem;
}

int64_t most_queries(const Search& args) {
  constexpr int kBytesForPair = 21;  // in widening.cu
  const Filter& filter = args.filter;
  int64_t bytes = 64 + (filter.centroids != nullptr ? args.lists.count * kBytesForPair : 0);
  if (!filter.exclusion.is_shared) bytes += table_bytes(filter.exclusion);
  for (const Condition& condition : filter.conditions)
    bytes += condition.is_shared ? 0 : table_bytes(condition);
  if (!std::ranges::all_of(filter.conditions, &Condition::is_shared))
    bytes += gathering_capacity(args) * sizeof(Candidate);
  return std::max<int64_t>(kScratchLimit / 4 / bytes, 1);
}

}  // namespace

Problem unfiltered_problem(const Search& args) {
  const Lists lists{args.lists.count > 0 ? args.lists : torchpq::Lists{0}};
  return {args.count, lists, args.top.mask, {args.top, args.metric}};
}

void tally_gathered(const Job& job) {
  const Candidates& gathered = job.problem.gathered;
  const auto counts = fetched(job.context, gathered.counts, job.problem.queries * kCounterStride);
  for (size_t i = 0; i < counts.size(); i += kCounterStride)
    tally("gathered", counts[i] <= gathered.capacity);
}

void for_filtered_batches(CudaContext& outer, const Search& args, int64_t width, bool may_gather,
                          const std::function<void(const Job&, const Search&)>& scan) {
  const int64_t size = ceil_div(args.count, ceil_div(args.count, most_queries(args)));
  BatchContext context(outer);
  std::vector<Condition> conditions;
  for (int64_t first = 0; first < args.count; first += size) {
    context.start_batch();
    tally("later_filtered_batches", first > 0);
    const Search batch =
        batch_of(args, width, first, std::min(size, args.count - first), conditions);
    scan({context, Device::current(), filtered_problem(context, batch, width, may_gather)}, batch);
  }
}

}  // namespace torchpq::cuda
