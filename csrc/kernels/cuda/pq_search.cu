#include "kernels/cuda/search/bounded_scan.cuh"
#include "kernels/cuda/search/code_rows.cuh"
#include "kernels/ivfpq_search.h"

namespace torchpq {
namespace cuda {
namespace {

RowCosts codeword_costs(const PqSearch& args, const Lists& lists, const NarrowLayout& layout) {
  const Codebook& book = args.codebook;
  const double gathers = book.dsub % 4 == 0 ? book.m * ceil_div<int64_t>(book.dsub, 32)
                                            : book.m * ceil_div<int64_t>(book.dsub, 8);
  const double row = 4 + gathers + book.dim() / 12.0;
  return {row,
          100,
          row,
          8 + 200.0 / std::max(layout.piece(), 4),
          layout.padding.steps(),
          layout.table_bytes(),
          args.metric == Metric::kL2 && !lists.flat()};
}

RowCosts with_table(RowCosts costs, const PqSearch& args, const Lists& lists) {
  const Codebook& book = args.codebook;
  const double table = book.ksub * book.dim() / 10.0;
  costs.exact_row = 0.3 + book.m * (book.ksub <= kWarp ? 0.05 : 0.11);
  costs.exact_list =
      300 + table / (args.metric == Metric::kL2 ? 1 : std::max<int64_t>(lists.nprobe, 1));
  return costs;
}

void search_codes(CudaContext& context, const PqSearch& args, const Lists& lists,
                  const float* centroids) {
  const Device device = Device::current();
  const Codebook& book = args.codebook;
  const Problem problem{args.top.queries, lists, args.top.mask, Results(args.top, args.metric)};
  const FloatQueries queries{args.queries, centroids, narrow_size(book.dim(), "M * dsub"),
                             args.metric};
  const Codes codes(args.codes, args.top.rows, args.format);
  const CodewordScorer by_codewords(queries, book, codes);
  const NarrowLayout layout(book, args.format);

  const RowCosts direct = codeword_costs(args, lists, layout),
                 tabled = with_table(direct, args, lists);
  const int64_t table_bytes =
      book.m * book.ksub * sizeof(float) +
      Selection::shared_bytes(ExactScan::kSmallestRound, ExactScan::kThreads) + 16;
  const bool use_table = table_bytes <= device.block_shared_bytes &&
                         exact_scan_cycles(problem, tabled) < exact_scan_cycles(problem, direct);
  const RowCosts& costs = use_table ? tabled : direct;

  QueryList left;
  if (const auto plan =
          plan_bounded_scan(device, problem, costs, exact_scan_cycles(problem, costs))) {
    const Frame frame = measure_frame(
        context, {{book.data, Dtype::kFloat32}, book.ksub, static_cast<int>(book.dsub)},
        layout.padding);
    const __half* table = narrow_codebook(context, book, layout, frame);
    const FloatBound bound{args.metric, Rounding(frame.positions)};
    left = bounded_scan(
        context, device, problem, *plan,
        [&](const Problem& batch, int64_t first, const Workspace& workspace) {
          prepare_pairs(context, batch, workspace, queries, first, frame);
        },
        [&](const ProductScan& scan) {
          scan_code_products(context, scan, codes, layout, table, bound);
        },
        by_codewords);
  }
  if (use_table) {
    exact_scan(context, device, problem, TableScorer(queries, book, codes), left);
  } else {
    exact_scan(context, device, problem, by_codewords, left);
  }
}

}  // namespace
}  // namespace cuda

void pq_search(CudaContext& context, const PqSearch& args) {
  cuda::search_codes(context, args, {args.top.rows}, nullptr);
}

void ivfpq_search(CudaContext& context, const IvfpqSearch& args) {
  const int64_t nprobe = args.lists > 0 ? args.nprobe : 0;
  const cuda::Lists lists{args.search.top.rows, args.lists,       nprobe,
                          args.probes,          args.list_starts, args.list_ends};
  cuda::search_codes(context, args.search, lists, args.centroids);
}

}  // namespace torchpq
