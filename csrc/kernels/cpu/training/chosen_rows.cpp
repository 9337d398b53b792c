#include <stdexcept>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"
#include "kernels/gradients.h"

namespace torchpq::TORCHPQ_SET {

void take_rows(const CpuContext& context, const TakeRows& args) {
  constexpr int64_t kAhead = 16;
  const auto is_outside = [&](int64_t id) { return id < 0 || id >= args.rows; };
  const int64_t* end = args.ids + args.count;
  if (const int64_t* stray = std::find_if(args.ids, end, is_outside); stray != end) {
    throw std::out_of_range("index out of range: ids must be 0 to " +
                            std::to_string(args.rows - 1) + ", got " + std::to_string(*stray));
  }
  for_each_item(context, args.count, 20 + args.bytes / 8, [&](int64_t item) {
    __builtin_prefetch(args.table + args.ids[std::min(item + kAhead, args.count - 1)] * args.bytes);
    std::memcpy(args.taken + item * args.bytes, args.table + args.ids[item] * args.bytes,
                args.bytes);
  });
}

void row_products(const CpuContext& context, const RowProducts& args) {
  constexpr int64_t kAtOnce = 4;
  const int64_t groups = ceil_div(args.k, kAtOnce);
  const auto is_inside = [&](int64_t row) { return row >= 0 && row < args.rows; };
  if (args.rows == 0) {
    std::fill_n(args.products, args.count * args.k, kNan);
    return;
  }
  with_type(args.weight, [&]<class T>(const T* weight) {
    for_each_range(context, args.count * groups, 100 + args.dim, [&](Range own) {
      const Buffer<float> input(args.dim);
      for (int64_t item = own.begin; item < own.end; ++item) {
        const int64_t at = item / groups;
        const int64_t first = at * args.k + item % groups * kAtOnce;
        const int64_t count = std::min(kAtOnce, (at + 1) * args.k - first);
        if (item == own.begin || item % groups == 0) {
          copy_floats(args.inputs, at * args.dim, args.dim, input.data());
        }
        std::array<const T*, kAtOnce> rows;
        for (int64_t i = 0; i < kAtOnce; ++i) {
          const int64_t row = args.picks[first + std::min(i, count - 1)];
          rows[i] = weight + (is_inside(row) ? row : 0) * args.dim;
        }
        const auto products = scores_of<Metric::kIp>(input.data(), rows, args.dim);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t row = args.picks[first + i];
          float bias = is_inside(row) ? 0 : kNan;
          if (is_inside(row) && args.bias.data != nullptr) {
            with_type(args.bias, [&](const auto* all) { bias = load_floats(all + row, 1)[0]; });
          }
          args.products[first + i] = products[i] + bias;
        }
      }
    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
