#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {
namespace {

// A warp a query, in place: it writes only where it has read.
__global__ void sift_candidates_kernel(const __grid_constant__ Problem batch,
                                       Candidates candidates) {
  const int64_t query = grid_thread() / kWarp;
  if (query >= batch.queries) return;
  const unsigned count = *candidates.count(query);
  if (count > candidates.capacity) return;
  Candidate* own = candidates.of(query);
  unsigned kept = 0;
  for (unsigned first = 0; first < count; first += kWarp) {
    Candidate candidate = own[min(first + lane_id(), count - 1)];
    candidate.row = batch.lists.row_at(candidate.row);
    const bool passes = first + lane_id() < count && batch.passes(query, candidate.row);
    const unsigned lanes = __ballot_sync(kAllLanes, passes);
    __syncwarp();
    if (passes) own[kept + __popc(lanes & ((1u << lane_id()) - 1))] = candidate;
    kept += __popc(lanes);
  }
  if (lane_id() == 0) *candidates.count(query) = kept;
}

}  // namespace

void sift_candidates(CudaContext& context, const Problem& batch, const Candidates& candidates) {
  if (batch.lists.picks == nullptr && batch.conditions.count == 0) return;
  launch(context, sift_candidates_kernel, thread_each(batch.queries * kWarp), batch, candidates);
}

}  // namespace torchpq::cuda
