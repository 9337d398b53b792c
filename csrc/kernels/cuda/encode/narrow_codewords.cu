#include "kernels/cuda/encode/stream.cuh"

namespace torchpq::cuda {
namespace {

// A warp a codeword, whose term is (t0, t1, t2, 0, loss, length, 0, 0). One that pads, is not
// finite or is too long becomes zeros, of no merit.
__global__ void narrow_codewords_kernel(const __grid_constant__ Stream stream) {
  constexpr int kWordsInLane = kMostSteps * kStepWords / kWarp;
  const Assignment& job = stream.job;
  const int codeword = static_cast<int>(grid_thread() / kWarp);
  const float scale = stream.frame.find_scale();
  if (grid_thread() == 0) *stream.frame.scale = scale;
  const auto value = [&](int dim) {
    if (codeword >= job.count || dim >= job.dim) return 0.f;
    return (job.codewords[codeword * job.dim + dim] - stream.frame.centre[dim]) * scale;
  };
  Narrower narrower;
  uint32_t words[kWordsInLane];
#pragma unroll
  for (int i = 0; i < kWordsInLane; ++i) {
    const int dim = 2 * (i * kWarp + lane_id());
    words[i] = narrower.pair(value(dim), value(dim + 1));
  }
  const uint32_t sizes = narrower.finish(kWarp);
  const bool counts = codeword < job.count && length_in(sizes) < 10 * kLongest;

  uint4* term = stream.term_of(codeword);
#pragma unroll
  for (int i = 0; i < kWordsInLane; ++i) {
    const int word = i * kWarp + lane_id(), place = place_in_step(word % kStepWords);
    if (word >= stream.steps() * kStepWords) break;
    uint4* chunk = term + (1 + word / kStepWords * 4 + place / 4) * kCodewordsAtOnce;
    reinterpret_cast<uint32_t*>(chunk)[place % 4] = counts ? words[i] : 0;
  }
  const uint2 parts =
      in_three_bfloat16(counts ? narrower.squares * (2 * stream.rounding.sum - 0.5f) : kNoMerit);
  if (lane_id() == 0) *term = {parts.x, parts.y, counts ? __byte_perm(sizes, 0, 0x1032) : 0, 0};
}

}  // namespace

void narrow_codewords(CudaContext& context, const Stream& stream) {
  launch(context, narrow_codewords_kernel,
         thread_each(int64_t{stream.products} * kCodewordsAtOnce * kWarp), stream);
}

}  // namespace torchpq::cuda
