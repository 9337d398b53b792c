// Rows that are stored as scalar codes.
#include "kernels/cpu/scalar_rows.h"
#include "kernels/cpu/search/plain_vectors.h"

namespace torchpq::TORCHPQ_SET {

// In this namespace, so that with_rows is found by its argument.
struct StoredScalars : ScalarCodes {};

void search(const CpuContext& context, const Search& args, const ScalarCodes& rows) {
  search_plainly(context, args, StoredScalars{rows}, rows.format.m, rows.format.m);
}

}  // namespace torchpq::TORCHPQ_SET
