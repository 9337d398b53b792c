#include "kernels/codec.h"
#include "kernels/cpu/tables.h"

namespace torchpq::TORCHPQ_SET {

void adc_table(const CpuContext& context, const AdcTable& args) {
  const Codebook& book = args.codebook;
  const CodewordLanes codewords(context, book);
  const int64_t cycles = codewords.vectors() * (4 + book.dsub);
  for_each_item(context, args.count * book.m, cycles, [&](int64_t item) {
    float* table = args.table + item * book.ksub;
    codewords.score(args.metric, item % book.m, args.queries + item * book.dsub,
                    [&](int64_t vector, F32 scores) {
                      store_first(table + vector * kLanes, scores, book.ksub);
                    });
  });
}

}  // namespace torchpq::TORCHPQ_SET
