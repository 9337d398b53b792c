// Rows that are stored as scalar codes.
#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/rows/scalar/integers.h"
#include "kernels/cpu/scalar_rows.h"
#include "kernels/cpu/search/plain_vectors.h"

namespace torchpq::TORCHPQ_SET {

// In this namespace, so that with_rows is found by its argument.
struct StoredScalars : ScalarCodes {};

void search(const CpuContext& context, const Search& args, const ScalarCodes& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, 4 * rows.format.m)) return;
  const StoredScalars stored{rows};
  PlainVectors vectors(stored, rows.format.m);
  const VectorSearch search(args, rows.format.m, rows.format.m);
  ExactMethod exact(search, vectors);
  const ProductMethod product(search, vectors);
  IntegerMethod integers(search, vectors, product, rows, args);
  drive(context, args, {rows.codes, rows.format.bytes(), search.dim, rows.scales},
        std::array<Method*, 2>{&exact, &integers}, &vectors);
}

}  // namespace torchpq::TORCHPQ_SET
