#include "kernels/pq_decode.h"

#include "kernels/cpu/codes.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Two overlapping copies of a fixed size serve the short sizes that are no power of two.
template <class Size>
void copy_codeword(uint8_t* to, const uint8_t* from, Size size) {
  const auto copy_ends = [&](auto piece) {
    std::memcpy(to, from, piece);
    std::memcpy(to + size - piece, from + size - piece, piece);
  };
  if (!std::is_integral_v<Size> || size > 64) {
    std::memcpy(to, from, size);
  } else if (size > 32) {
    copy_ends(Constant<32>{});
  } else if (size > 16) {
    copy_ends(Constant<16>{});
  } else if (size > 8) {
    copy_ends(Constant<8>{});
  } else {
    copy_ends(Constant<4>{});
  }
}

template <class Bits, class Size>
void decode_rows(PqDecode args, Range rows, Bits bits, Size size) {
  uint8_t* to = args.decoded + rows.begin * args.format.m * size;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const uint8_t* codes = args.codes + row * args.format.bytes();
    for (int64_t sub = 0; sub < args.format.m; ++sub, to += size) {
      copy_codeword(to, args.codebook + ((sub << bits) + read_code(codes, sub, bits)) * size, size);
    }
  }
}

}  // namespace

void pq_decode(const CpuContext& context, const PqDecode& args) {
  for_each_range(
      context, args.rows, args.format.m * (2 + args.codeword_bytes / 8), [&](Range rows) {
        with_constant<4, 8>(args.format.bits, [&](auto bits) {
          with_constant<2, 4, 8, 16, 32>(args.codeword_bytes,
                                         [&](auto size) { decode_rows(args, rows, bits, size); });
        });
      });
}

}  // namespace torchpq::TORCHPQ_SET
