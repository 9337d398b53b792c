// pack_codes and its inverse.
#include <stdexcept>
#include <string>

#include "kernels/codec.h"
#include "kernels/cpu/codes.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

void pack_codes(const CpuContext& context, const PackCodes& args) {
  const CodeFormat format = args.format;
  for_each_item(context, args.rows, 2 * format.m, [&](int64_t row) {
    const int64_t* indices = args.indices + row * format.m;
    const auto is_bad = [&](int64_t index) { return index >> format.bits != 0; };
    int64_t any_bits = 0;
    for (int64_t sub = 0; sub < format.m; ++sub) any_bits |= indices[sub];
    if (is_bad(any_bits)) {
      throw std::runtime_error("torchpq::pack_codes: indices must be 0 to " +
                               std::to_string((1 << format.bits) - 1) + ", got " +
                               std::to_string(*std::find_if(indices, indices + format.m, is_bad)));
    }
    write_codes(args.codes + row * format.bytes(), format,
                [=](int64_t sub) { return indices[sub]; });
  });
}

void unpack_codes(const CpuContext& context, const UnpackCodes& args) {
  const int64_t m = args.format.m;
  with_constant<4, 8>(args.format.bits, [&](auto bits) {
    for_each_item(context, args.rows, 2 * m, [&, m](int64_t row) {
      const uint8_t* codes = args.codes + row * args.format.bytes();
      int64_t* indices = args.indices + row * m;
      for_each_code(codes, m, bits, [=](int64_t sub, int64_t code) { indices[sub] = code; });
    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
