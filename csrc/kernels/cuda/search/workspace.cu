#include <vector>

#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {
namespace {

// Lays arrays out in one allocation. Without a base it only measures.
class Arena {
 public:
  explicit Arena(char* base) : base_(base) {}
  int64_t used() const { return used_; }

  template <class T>
  void take(T*& array, int64_t count) {
    array = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up<int64_t>(count * sizeof(T), 128);
  }

 private:
  char* base_;
  int64_t used_ = 0;
};

}  // namespace

Workspace::Workspace(CudaContext& context, const Problem& problem, const BoundedPlan& plan)
    : plan(plan), grouping{} {
  const Lists& lists = problem.lists;
  const int64_t queries = plan.batch, pairs = queries * lists.nprobe;
  const auto lay_out = [&](Arena arena) {
    arena.take(unsettled.count, 1);
    arena.take(items_taken, 2);
    arena.take(candidate_counts, queries * kCounterStride);
    arena.take(slots, queries * plan.slots);
    if (!lists.flat()) arena.take(grouping.list_pairs, lists.count * kCounterStride);
    arena.take(zeroed_end, 0);
    if (!lists.flat()) {
      arena.take(grouping.pair_ranks, pairs);
      arena.take(grouping.first_pair, lists.count + 1);
      for (int64_t*& first_item : grouping.first_item) arena.take(first_item, lists.count + 1);
    }
    arena.take(vectors, (plan.vector_per_pair ? pairs : queries) * plan.steps * (kStepBytes / 4));
    arena.take(entries, pairs);
    arena.take(terms, pairs);
    arena.take(thresholds, queries);
    arena.take(candidates, queries * plan.capacity);
    arena.take(unsettled.queries, problem.queries);
    return arena.used();
  };
  lay_out(Arena(context.scratch<char>(lay_out(Arena(nullptr)))));
}

void Workspace::tally_batch(CudaContext& context, int64_t queries, bool is_last) const {
  const auto fetched = [&](const unsigned* from, int64_t count) {
    std::vector<unsigned> values(count);
    check(cudaMemcpyAsync(values.data(), from, count * sizeof(unsigned), cudaMemcpyDeviceToHost,
                          context.stream()));
    check(cudaStreamSynchronize(context.stream()));
    return values;
  };
  const std::vector<unsigned> counts = fetched(candidate_counts, queries * kCounterStride);
  for (int64_t query = 0; query < queries; ++query) {
    const int64_t candidates = counts[query * kCounterStride];
    if (candidates <= plan.capacity) tally("rescored", candidates);
  }
  if (is_last) tally("fell_back", fetched(unsettled.count, 1)[0]);
}

}  // namespace torchpq::cuda
