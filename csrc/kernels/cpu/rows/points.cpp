// Rows that are stored as they are.
#include "kernels/cpu/rows/points.h"

#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/search/plain_vectors.h"

namespace torchpq::TORCHPQ_SET {

// In this namespace, so that with_rows is found by its argument.
struct StoredPoints : Points {};

template <class Body>
void with_rows(const StoredPoints& stored, const Body& body) {
  with_type(stored.values, [&](const auto* points) {
    body([points, dim = stored.dim](int64_t row) { return points + row * dim; });
  });
}

void search_strided(const CpuContext& context, const Search& args, const Points& rows,
                    int64_t query_stride) {
  const int64_t bytes = rows.dim * (rows.values.dtype == Dtype::kFloat32 ? 4 : 2);
  search_plainly(context, args, VectorSearch(args, rows.dim, query_stride), StoredPoints{rows},
                 {rows.values.data, bytes, rows.dim});
}

void search(const CpuContext& context, const Search& args, const Points& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, 4 * rows.dim)) return;
  search_strided(context, args, rows, rows.dim);
}

}  // namespace torchpq::TORCHPQ_SET
