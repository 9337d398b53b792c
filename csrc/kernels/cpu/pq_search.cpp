// pq_search, which is ivfpq_search with one list and no centroid, and ivfpq_search itself.
#include <stdexcept>
#include <string>

#include "kernels/cpu/search/coded_points.h"
#include "kernels/cpu/search/lookup.h"
#include "kernels/cpu/search/product.h"
#include "kernels/ivfpq_search.h"

namespace torchpq::TORCHPQ_SET {
namespace {

void search_codes(const CpuContext& context, const PqSearch& args, const Lists& lists,
                  const float* centroids) {
  CodedPoints points(args);
  const int64_t dim = args.codebook.dim();
  const VectorSearch vectors{args.queries, dim, dim, args.metric, centroids, points};
  ExactMethod exact(vectors);
  const bool one_table = args.metric == Metric::kIp && args.top.queries == 1;
  LookupMethod lookup(vectors, args,
                      one_table ? std::max<int64_t>(lists.nprobe / context.threads(), 1) : 1);
  ProductMethod product(vectors, points);
  search(context, args.top, lists, std::array<Method*, 3>{&exact, &lookup, &product}, args.metric);
}

void check_lists(const CpuContext& context, const IvfpqSearch& args) {
  using std::to_string;
  const TopK<float>& top = args.search.top;
  for (int64_t list = 0; list < args.lists; ++list) {
    const int64_t start = args.list_starts[list];
    const int64_t end = args.list_ends[list];
    if (start < 0 || start > end || end > top.rows) {
      throw std::runtime_error(
          "torchpq::ivfpq_search: list_starts and list_ends must satisfy 0 <= start <= end <= " +
          to_string(top.rows) + ", got " + to_string(start) + " and " + to_string(end) +
          " for list " + to_string(list));
    }
  }
  for_each_item(context, top.queries * args.nprobe, 1, [&](int64_t i) {
    if (args.probes[i] < -1 || args.probes[i] >= args.lists) {
      throw std::runtime_error("torchpq::ivfpq_search: probes must be -1 to " +
                               to_string(args.lists - 1) + ", got " + to_string(args.probes[i]));
    }
  });
}

}  // namespace

void pq_search(const CpuContext& context, const PqSearch& args) {
  search_codes(context, args, all_rows(args.top.rows), nullptr);
}

void ivfpq_search(const CpuContext& context, const IvfpqSearch& args) {
  check_lists(context, args);
  const Lists lists{args.list_starts, args.list_ends, args.lists, args.probes, args.nprobe};
  search_codes(context, args.search, lists, args.centroids);
}

}  // namespace torchpq::TORCHPQ_SET
