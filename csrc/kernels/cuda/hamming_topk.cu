#include "kernels/cuda/search/binary_rows.cuh"
#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/cuda/search/order_by_row.cuh"
#include "kernels/cuda/search/stored_distances.cuh"
#include "kernels/hamming_topk.h"

namespace torchpq {
namespace cuda {
namespace {

// A thread a chunk.
__global__ void prepare_queries_kernel(BinaryCodes queries, int64_t first_query, int64_t count,
                                       const __grid_constant__ Workspace workspace) {
  const int index = static_cast<int>(grid_thread()), chunks = 4 * workspace.plan.steps;
  const int query = index / chunks, chunk = index % chunks;
  if (query >= count) return;
  queries.open();
  const BinaryRows::Decoder<1> decoder{queries};
  const uint4 bits = decoder.decode(decoder.fetch(first_query + query, chunk), chunk);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  for (int i = 0; i < 4; ++i) workspace.store_word(query, chunk / 4, chunk % 4 * 4 + i, words[i]);
  if (chunk == 0) workspace.enter_pair(query, {query, 0}, {});
}

template <int kAlignment>
void search_bits(CudaContext& context, const Device& device, const HammingTopk& args,
                 const HammingScorer<kAlignment>& scorer) {
  const TopK<int32_t>& top = args.top;
  const Problem problem{top.queries, {top.rows}, top.mask, Results(top)};
  const int64_t steps = ceil_div<int64_t>(8 * args.bytes, BinaryRows::kStepBits);
  const double row = 0.3 + scorer.codes.chunks() * 0.5;
  const RowCosts costs{
      .exact_row = row, .rescore_row = row + 2, .decode_row = row + 2, .steps = steps};
  const double streaming = exact_scan_cycles(problem, costs);
  const double storing = StoredDistances::cycles(device, problem, scorer.codes.chunks());
  const int64_t padded_bits = steps * BinaryRows::kStepBits;
  const double rival =
      padded_bits < HammingBound::kHopelessStart ? std::min(streaming, storing) : 0;

  QueryList left;
  if (const auto plan = plan_bounded_scan(device, problem, costs, rival)) {
    const auto prepare = [&](const Problem& batch, int64_t first, const Workspace& workspace) {
      launch(context, prepare_queries_kernel, thread_each(batch.queries * 4 * steps),
             scorer.queries, first, batch.queries, workspace);
    };
    left = bounded_scan(context, device, problem, *plan, prepare, BinaryRows{scorer.codes},
                        HammingBound{static_cast<uint32_t>(padded_bits)}, scorer);
  } else if (storing < streaming) {
    return exact_scan(context, device, problem, StoredDistances::kCosts,
                      store_distances(context, problem, scorer));
  }
  exact_scan(context, device, problem, costs, scorer, left);
}

}  // namespace
}  // namespace cuda

void hamming_topk(CudaContext& context, const HammingTopk& args) {
  const auto device = cuda::Device::current();
  const cuda::BinaryCodes queries(args.queries, args.top.queries, args.bytes),
      codes(args.codes, args.top.rows, args.bytes);
  cuda::with_alignment(std::min(queries.alignment(), codes.alignment()), [&](auto alignment) {
    cuda::search_bits(context, device, args, cuda::HammingScorer<alignment>(queries, codes));
  });
  if (!args.sorted) cuda::order_by_row(context, device, args.top);
}

}  // namespace torchpq
