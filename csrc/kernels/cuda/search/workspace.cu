#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {
namespace {

// A warp a query; the answer is built bit by bit from the top.
__global__ void find_thresholds_kernel(int64_t queries,
                                       const __grid_constant__ Workspace workspace) {
  const int64_t query = grid_thread() / kWarp;
  if (query >= queries) return;
  const int slots = workspace.plan.slots, rank = workspace.plan.sample_rank;
  Grade own[kMostSlots / kWarp];
#pragma unroll
  for (int i = 0; i < kMostSlots / kWarp; ++i) {
    own[i] = i * kWarp < slots ? workspace.slots[query * slots + i * kWarp + lane_id()] : 0;
  }
  Grade least = 0;
  for (Grade bit = 1u << 31; bit != 0; bit /= 2) {
    int count = 0;
    for (const Grade value : own) count += value >= (least | bit);
    count = __reduce_add_sync(kAllLanes, count);
    if (count >= rank) least |= bit;
    if (count == rank) break;
  }
  Grade found = ~Grade{0};
  for (const Grade value : own) found = value >= least ? min(found, value) : found;
  found = __reduce_min_sync(kAllLanes, found);
  if (lane_id() == 0) workspace.thresholds[query] = least == 0 ? kNoGrade : ~found;
}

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
    arena.take(candidate_counts, queries);
    arena.take(slots, queries * plan.slots);
    if (!lists.flat()) arena.take(grouping.list_pairs, lists.count);
    arena.take(zeroed_end, 0);
    if (!lists.flat()) {
      arena.take(grouping.pair_places, pairs);
      arena.take(grouping.order, pairs);
      arena.take(grouping.first_pair, lists.count + 1);
      for (int64_t*& first_item : grouping.first_item) arena.take(first_item, lists.count + 1);
    }
    arena.take(vectors, (plan.vector_per_pair ? pairs : queries) * plan.steps * (kStepBytes / 4));
    arena.take(terms, pairs);
    arena.take(thresholds, queries);
    arena.take(candidates, queries * plan.capacity);
    arena.take(unsettled.queries, problem.queries);
    return arena.used();
  };
  lay_out(Arena(context.scratch<char>(lay_out(Arena(nullptr)))));
}

void find_thresholds(CudaContext& context, int64_t queries, const Workspace& workspace) {
  launch(context, find_thresholds_kernel, thread_each(queries * kWarp), queries, workspace);
}

}  // namespace torchpq::cuda
