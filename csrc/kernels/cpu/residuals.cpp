#include <functional>

#include "kernels/codec.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

void residuals(const CpuContext& context, const Residuals& args) {
  for_each_item(context, args.rows, 10 + args.width / 2, [&](int64_t row) {
    const float* x = args.x + row * args.width;
    std::transform(x, x + args.width, args.centroids + args.lists[row] * args.width,
                   args.residuals + row * args.width, std::minus{});
  });
}

}  // namespace torchpq::TORCHPQ_SET
