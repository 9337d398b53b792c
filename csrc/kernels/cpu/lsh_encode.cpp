#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"
#include "kernels/rowwise.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The bytes for up to 64 values, in memory order.
template <class T, class Count>
uint64_t sign_bytes(const T* x, Count count) {
  uint64_t bits = 0;
  for_each_vector(count, [&](int64_t i, auto lanes) {
    stream_ahead(x + i);
    const F32 values = load_floats(x + i, lanes);
    bits |= uint64_t{at_most(F32{}, values) & ~at_most(values, F32{})} << i;
  });
  // Each byte starts at its most significant bit.
  bits = (bits >> 1 & 0x5555555555555555) | (bits & 0x5555555555555555) << 1;
  bits = (bits >> 2 & 0x3333333333333333) | (bits & 0x3333333333333333) << 2;
  return (bits >> 4 & 0x0f0f0f0f0f0f0f0f) | (bits & 0x0f0f0f0f0f0f0f0f) << 4;
}

template <class T>
[[gnu::flatten]] void encode_run(const T* x, int64_t count, uint8_t* codes) {
  for (; count >= 64; count -= 64, x += 64, codes += 8) store(codes, sign_bytes(x, Constant<64>{}));
  for (uint64_t bytes = sign_bytes(x, count); count > 0; count -= 8, bytes >>= 8) {
    *codes++ = static_cast<uint8_t>(bytes);
  }
}

}  // namespace

void lsh_encode(const CpuContext& context, const LshEncode& args) {
  const int64_t bytes = ceil_div<int64_t>(args.width, 8);
  with_type(args.x, [&](const auto* x) {
    if (args.width % 8 == 0) {
      // Without padding the rows are one stream.
      for_each_range(context, args.rows * bytes, 2, [&](Range own) {
        encode_run(x + 8 * own.begin, 8 * own.size(), args.codes + own.begin);
      });
    } else {
      for_each_item(context, args.rows, 10 + 2 * bytes, [&](int64_t row) {
        encode_run(x + row * args.width, args.width, args.codes + row * bytes);
      });
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
