// Each output is summed lane by lane and then in one fixed tree, whatever block it falls in.
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"
#include "kernels/rowwise.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The sums of so many rows and outputs stay in registers.
constexpr int64_t kRowsAtOnce = kRegisters == 32 ? 6 : 3;
constexpr int64_t kOutputsAtOnce = 4;

// A thread takes this many outputs of those rows at a time.
constexpr int64_t kOutputsPerItem = 64;

// Lane i of the result is the total of sums[i].
F32 totals_of(const std::array<F32, kOutputsAtOnce>& sums) {
  const F32 runs = reduce_each<kOutputsAtOnce>([&](int64_t i) { return sums[i]; }, plus);
  return reduce_each<kLanes / kOutputsAtOnce>([&](int64_t /*i*/) { return runs; }, plus);
}

template <int64_t count>
[[gnu::flatten, gnu::noinline]] void rotate_block(const Rotate& args, int64_t row, int64_t output) {
  const int64_t width = args.width;
  const float* x = args.x + row * width;
  std::array<const float*, kOutputsAtOnce> axes;
  unrolled<kOutputsAtOnce>(
      [&](auto o) { axes[o] = args.matrix + std::min(output + o, args.outputs - 1) * width; });
  std::array<std::array<F32, kOutputsAtOnce>, count> sums{};
  for_each_vector(width, [&](int64_t i, auto lanes) {
    std::array<F32, count> values;
    unrolled<count>([&](auto r) { values[r] = load_floats(x + r * width + i, lanes); });
    unrolled<kOutputsAtOnce>([&](auto o) {
      const F32 axis = load_floats(axes[o] + i, lanes);
      unrolled<count>([&](auto r) { sums[r][o] = multiply_add(values[r], axis, sums[r][o]); });
    });
  });
  with_constant<kOutputsAtOnce>(std::min(kOutputsAtOnce, args.outputs - output), [&](auto outputs) {
    unrolled<count>([&](auto r) {
      store_first(args.rotated + (row + r) * args.outputs + output, totals_of(sums[r]), outputs);
    });
  });
}

}  // namespace

void rotate(const CpuContext& context, const Rotate& args) {
  const int64_t parts = ceil_div(args.outputs, kOutputsPerItem);
  const int64_t products = std::min(args.rows, kRowsAtOnce) * ceil_div(args.outputs, parts);
  const int64_t cycles = products * (2 + args.width / kLanes);
  for_each_item(context, ceil_div(args.rows, kRowsAtOnce) * parts, cycles, [&](int64_t item) {
    const int64_t first_row = item / parts * kRowsAtOnce;
    const int64_t first = item % parts * kOutputsPerItem;
    const int64_t end = std::min(first + kOutputsPerItem, args.outputs);
    for (int64_t output = first; output < end; output += kOutputsAtOnce) {
      if (first_row + kRowsAtOnce <= args.rows) {
        rotate_block<kRowsAtOnce>(args, first_row, output);
      } else {
        for (int64_t row = first_row; row < args.rows; ++row) rotate_block<1>(args, row, output);
      }
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
