// The candidates of each query are scored and selected as the rows of one list are.
#include "kernels/cpu/rows/fine_vectors.h"
#include "kernels/cpu/search/plain_scorer.h"

namespace torchpq::TORCHPQ_SET {

namespace {

// Candidates lie anywhere in memory, so a few are asked for at once.
constexpr int64_t kCandidatesAtOnce = 16;

void settle_candidates(const Refinement& args, const int64_t* candidates, const ListQuery& query,
                       Leaders& leaders) {
  const FineVectors& fine = args.vectors;
  const RowMemory memory{fine.values, fine.dim * fine.bits / 8, fine.dim, fine.scales};
  std::array<uint32_t, kCandidatesAtOnce> rows;
  for (int64_t next = 0; next < args.each;) {
    int64_t count = 0;
    for (; next < args.each && count < kCandidatesAtOnce; ++next) {
      const int64_t row = candidates[next];
      if (row < 0 || row >= args.rows) continue;
      rows[count++] = static_cast<uint32_t>(row);
      memory.fetch(row);
    }
    query.settle(Rows(rows.data(), count), leaders);
  }
}

}  // namespace

void refine(const CpuContext& context, const Refinement& args) {
  const StoredFineVectors stored{args.vectors};
  const Lists one_list{.rows = args.rows, .centroids = stored.centre};
  const VectorSearch search({args.queries, args.count, args.metric, one_list, args.top}, stored.dim,
                            stored.dim);
  const int64_t cycles = args.each * (100 + stored.dim / 2) + 20 * args.top.k;
  for_each_range(context, args.count, cycles, [&](Range own) {
    PlainScorer scorer(stored, stored.dim);
    ListQuery query(search, scorer);
    Leaders leaders(SerialContext(), 1, std::clamp<int64_t>(args.each, 1, args.top.k));
    for (int64_t index = own.begin; index < own.end; ++index) {
      leaders.reset(0);
      query.set(0, index, 0);
      settle_candidates(args, args.candidates + index * args.each, query, leaders);
      write_results(leaders, 0, args.top, args.metric, index * args.top.k);
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
