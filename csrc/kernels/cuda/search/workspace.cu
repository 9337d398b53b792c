#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

Workspace::Workspace(CudaContext& context, const Problem& problem, const BoundedPlan& plan)
    : plan(plan), grouping{{plan.passes[0], plan.passes[1]}} {
  const Lists& lists = problem.lists;
  const int64_t queries = plan.batch, pairs = queries * lists.nprobe;
  candidates.capacity = plan.capacity;
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(unsettled.count, 1);
    arena.take(items_taken, 2);
    arena.take(candidates.counts, queries * kCounterStride);
    arena.take(slots, queries * plan.slots);
    zeroed_end = grouping.lay_out(arena, lists, queries);
    arena.take(vectors, (plan.vector_per_pair ? pairs : queries) * plan.steps * kStepWords);
    arena.take(entries, pairs);
    arena.take(terms, pairs);
    arena.take(thresholds, queries);
    arena.take(candidates.rows, queries * plan.capacity);
    arena.take(unsettled.queries, problem.queries);
  });
}

void Workspace::tally_batch(CudaContext& context, int64_t queries) const {
  const std::vector<unsigned> counts =
      fetched(context, candidates.counts, queries * kCounterStride);
  for (int64_t query = 0; query < queries; ++query) {
    const int64_t count = counts[query * kCounterStride];
    if (count <= plan.capacity) tally("rescored", count);
  }
}

}  // namespace torchpq::cuda
