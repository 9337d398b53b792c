#include "kernels/codec.h"
#include "kernels/cpu/decoder.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

void pq_decode(const CpuContext& context, const PqDecode& args) {
  const Decoder decode({args.codebook, args.format, args.codeword_bytes});
  const int64_t code_bytes = args.format.bytes();
  const int64_t row_bytes = args.format.m * args.codeword_bytes;
  for_each_item(context, args.rows, 2 * args.format.m + row_bytes / 8, [&](int64_t row) {
    decode(args.codes + row * code_bytes, args.decoded + row * row_bytes);
  });
}

}  // namespace torchpq::TORCHPQ_SET
