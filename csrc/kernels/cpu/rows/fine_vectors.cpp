// The vectors to refine by, scanned like rows. They score as in refine.cpp, bit for bit.
#include "kernels/cpu/rows/fine_vectors.h"

#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/search/plain_vectors.h"

namespace torchpq::TORCHPQ_SET {

void search(const CpuContext& context, const Search& args, const FineVectors& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, 4 * rows.dim)) return;
  VectorSearch search(args, rows.dim, rows.dim);
  search.set_centre(rows.centre);
  search_plainly(context, args, search, StoredFineVectors{rows},
                 {rows.values, rows.dim * rows.bits / 8, rows.dim, rows.scales});
}

}  // namespace torchpq::TORCHPQ_SET
