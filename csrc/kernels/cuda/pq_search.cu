#include "kernels/cuda/search/code_rows.cuh"
#include "kernels/cuda/search/exact_scan.cuh"
#include "kernels/cuda/search/float_scan.cuh"
#include "kernels/ivfpq_search.h"

namespace torchpq {
namespace cuda {
namespace {

RowCosts codeword_costs(const PqSearch& args, const Lists& lists, const NarrowLayout& layout) {
  const Codebook& book = args.codebook;
  const int64_t steps = layout.padding.steps();
  const double row = 4 + book.m / 2.0 + book.dim() * (book.dsub % 4 == 0 ? 0.25 : 0.6);
  return {.exact_row = row,
          .exact_list = 100,
          .rescore_row = row,
          .decode_row = 2 + 3.0 * steps,
          .steps = steps,
          .vector_per_pair = args.metric == Metric::kL2 || lists.flat(),
          .table_bytes = layout.table_bytes()};
}

RowCosts with_table(const Device& device, RowCosts costs, const PqSearch& args, const Lists& lists,
                    bool banked) {
  const Codebook& book = args.codebook;
  costs.adc_bytes = round_up<int64_t>(book.m * book.ksub * sizeof(float), 16);
  const double table = book.ksub * book.dim() / 12.0;
  costs.exact_row = 0.5 + book.m * (banked || book.ksub <= kWarp ? 0.06 : 0.125);
  costs.exact_list =
      800 + table / (args.metric == Metric::kL2 ? 1 : std::max<int64_t>(lists.nprobe, 1));
  // A large table leaves little room for other blocks and for the L1 cache.
  if (3 * costs.adc_bytes > device.block_shared_bytes) {
    costs.exact_row *= 1.5;
    costs.exact_list *= 1.5;
  }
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
  const NarrowLayout layout(book, codes);

  const bool banked = BankedTable::suits(book, codes);
  const RowCosts direct = codeword_costs(args, lists, layout),
                 tabled = with_table(device, direct, args, lists, banked);
  const int64_t table_bytes =
      tabled.adc_bytes + Selection::shared_bytes(ExactScan::kSmallestRound, ExactScan::kThreads);
  const bool use_table = table_bytes <= device.block_shared_bytes &&
                         exact_scan_cycles(problem, tabled) < exact_scan_cycles(problem, direct);
  const RowCosts& costs = use_table ? tabled : direct;
  const auto with_exact_scorer = [&](const auto& body) {
    if (!use_table) return body(by_codewords);
    if (banked) return body(TableScorer<BankedTable>(queries, book, codes));
    body(TableScorer<PlainTable>(queries, book, codes));
  };

  QueryList left;
  const double rival =
      layout.table_bytes() <= kScratchLimit / 4 ? exact_scan_cycles(problem, costs) : 0;
  if (const auto plan = plan_bounded_scan(device, problem, costs, rival)) {
    const Frame frame = measure_frame(
        context, {{book.data, Dtype::kFloat32}, book.ksub, static_cast<int>(book.dsub)},
        layout.padding);
    const CodeRows rows(context, book, codes, layout, frame);
    const auto scan = [&](const auto& scorer) {
      left = bounded_float_scan(context, device, problem, *plan, frame, rows, scorer);
    };
    plan->rescoring.by_table ? with_exact_scorer(scan) : scan(by_codewords);
  }
  with_exact_scorer(
      [&](const auto& scorer) { exact_scan(context, device, problem, costs, scorer, left); });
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
