// The CPU's kernels of shortlist.h. They leave their arithmetic to others, so one build serves all
// instruction sets.
#include "kernels/shortlist.h"

#include <algorithm>
#include <cmath>

#include "kernels/rowwise.h"

namespace torchpq {

void hash_inputs(CpuContext& context, const HashInputs& args) {
  constexpr int64_t kMostFloats = 1 << 20;
  const int64_t step = std::clamp<int64_t>(kMostFloats / args.bits, 1, args.rows);
  auto* projected = context.scratch<float>(step * args.bits);
  for (int64_t first = 0; first < args.rows; first += step) {
    const int64_t rows = std::min(step, args.rows - first);
    const float* x = static_cast<const float*>(args.x.data) + first * args.width;
    rotate(context, {x, args.projection, rows, args.width, args.bits, projected});
    for (float* row = projected; row < projected + rows * args.bits; row += args.bits) {
      std::transform(row, row + args.bits, args.offset, row, std::plus());
    }
    lsh_encode(context, {{projected, Dtype::kFloat32},
                         rows,
                         args.bits,
                         args.codes + first * ceil_div<int64_t>(args.bits, 8)});
  }
}

// NOLINTNEXTLINE(misc-const-correctness): the contract fixes the signature.
void spread_products(CpuContext& context, const SpreadProducts& args) {
  constexpr int64_t kLeastPlaces = 1 << 16;  // for a thread
  context.parallel_for(args.count, ceil_div(kLeastPlaces, args.places),
                       [&](int64_t at, int64_t end) {
                         for (; at < end; ++at) {
                           float* logits = static_cast<float*>(args.logits) + at * args.places;
                           std::fill_n(logits, args.places, -INFINITY);
                           for (int64_t i = at * args.k; i < (at + 1) * args.k; ++i) {
                             logits[args.picks[i]] = args.products[i];
                           }
                         }
                       });
}

}  // namespace torchpq
