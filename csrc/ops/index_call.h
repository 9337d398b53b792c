// One search or count in an index, whatever its kind of row.
#pragma once

#include "ops/filter_arguments.h"
#include "ops/placing.h"
#include "ops/search_call.h"

namespace torchpq::ops {

using Optional = std::optional<Tensor>;

// The arguments that follow each op's rows. A flat index has no list bounds, at most one centroid,
// and `count` rows in use. With `refine` above 0, the best k * refine are ranked again by vectors.
// With `refines_all` there is no first stage, and the vectors score every probed row. `wanted` is
// k for a search, and the thresholds for a count.
// clang-format off
#define TORCHPQ_INDEX_SCHEMA(wanted) \
  "Tensor ids, Tensor? centroids, Tensor? list_starts, Tensor? list_ends, SymInt nprobe, " \
  "SymInt count, " wanted ", str metric='l2', Tensor? mask=None, Tensor? rotation=None, " \
  "SymInt refine=0, Tensor? vectors=None, Tensor? vector_scales=None, " \
  "Tensor? vector_center=None, Tensor[]? columns=None, Tensor[]? values=None, " \
  "int[]? tests=None, Tensor? exclude=None, bool widens=False, bool refines_all=False)"
#define TORCHPQ_INDEX_PARAMETERS \
  const Tensor& ids, const Optional& centroids, const Optional& starts, const Optional& ends, \
  int64_t nprobe, int64_t count, const Wanted& wanted, const Text& metric, const Optional& mask, \
  const Optional& rotation, int64_t refine, const Optional& vectors, \
  const Optional& vector_scales, const Optional& vector_center, \
  const std::optional<Tensors>& columns, const std::optional<Tensors>& values, \
  const std::optional<std::vector<int64_t>>& tests, const Optional& exclude, bool widens, \
  bool refines_all
#define TORCHPQ_INDEX_ARGUMENTS \
  {ids, centroids, starts, ends, nprobe, count, metric, mask, rotation, refine, vectors, \
   vector_scales, vector_center, columns, values, tests, exclude, widens, refines_all}
// clang-format on

struct Index {
  const Tensor& ids;
  const Optional &centroids, &starts, &ends;
  int64_t nprobe, count;
  const Text& metric;
  const Optional &mask, &rotation;
  int64_t refine;
  const Optional &vectors, &vector_scales, &vector_center;
  const std::optional<Tensors>&columns, &values;
  const std::optional<std::vector<int64_t>>& tests;
  const Optional& exclude;
  bool widens, refines_all;
};

inline Metric index_metric(const Call& call, const Text& text) {
  return text.value == "cosine" ? Metric::kCosine : call.metric(text);
}

template <class Backend>
class IndexCall {
 public:
  IndexCall(Call& call, const Tensor& queries, const Index& index)
      : call_(call),
        index_(index),
        metric_(index_metric(call, index.metric)),
        prepared_(metric_ == Metric::kCosine ? normalized<Backend>(call, "queries", queries)
                                             : queries),
        placed_(index.rotation ? rotated<Backend>(call, "queries", prepared_, *index.rotation)
                               : prepared_) {}

  // The queries as the rows see them.
  const Tensor& placed() const { return placed_; }

  void place_as_bits(const Tensor& hashed) { placed_ = hashed; }

  template <class Rows>
  ScoresRowsAndIds among(const Rows& rows, int64_t stored, int64_t k) {
    // First, so that a GPU works while the results are allocated.
    SearchCall<Backend> search = open<Rows>(stored, k, index_.widens && !index_.refines_all);
    if (index_.refine > 0 && !index_.refines_all) return refined(search, rows, stored);
    const Tensor ids = search.report_ids();
    return std::tuple_cat(
        index_.refines_all ? search.top_k(turn_to_vectors(search, stored)) : search.top_k(rows),
        std::tuple(ids));
  }

  template <class Rows>
  Tensor among(const Rows& rows, int64_t stored, const Tensor& thresholds) {
    call_.check(index_.refine <= 0 || index_.refines_all,
                "refine must be 0 in a count without refines_all, got ", index_.refine);
    SearchCall<Backend> search = open<Rows>(stored, 1, false);
    return index_.refines_all ? search.count(turn_to_vectors(search, stored), thresholds)
                              : search.count(rows, thresholds);
  }

 private:
  template <class Rows>
  SearchCall<Backend> open(int64_t stored, int64_t k, bool widens) {
    call_.check(index_.refine >= 0, "refine must be at least 0, got ", index_.refine);
    const Metric metric = std::is_same_v<Rows, Bits> ? Metric::kHamming : metric_;
    SearchCall<Backend> search(call_, placed_, stored, k, metric, index_.mask);
    open_lists(search, widens);
    if (std::is_same_v<Rows, Points>) search.args.lists.centroids = nullptr;
    search.set_ids(index_.ids, stored);
    conditions_ =
        conditions_of(call_, prepared_, stored, index_.columns, index_.values, index_.tests);
    Filter& filter = search.args.filter;
    filter.conditions = conditions_;
    filter.exclusion = exclusion_of(call_, prepared_, search.args.top.row_ids, index_.exclude);
    return search;
  }

  void open_lists(SearchCall<Backend>& search, bool widens) const {
    Lists& lists = search.args.lists;
    call_.check(index_.count >= 0 && index_.count <= lists.rows, "count must be 0 to ", lists.rows,
                ", got ", index_.count);
    if (index_.centroids && index_.starts && index_.ends) {
      search.set_lists(*index_.centroids, *index_.starts, *index_.ends);
      widens ? search.probe_at_least(index_.nprobe) : search.probe(index_.nprobe);
      return;
    }
    if (index_.centroids) search.set_centroids(*index_.centroids);
    call_.check(!index_.starts && !index_.ends && lists.count == 1,
                "centroids, list_starts and list_ends must come together, but for one centroid");
    lists.rows = index_.count;
  }

  FineVectors vectors(int64_t stored) const {
    if (!index_.vectors || !index_.vector_scales || !index_.vector_center)
      call_.fail("refine needs vectors, vector_scales and vector_center");
    const FineVectors fine = fine_vectors(call_, prepared_, *index_.vectors, *index_.vector_scales,
                                          *index_.vector_center);
    call_.check(index_.vectors->size(0) == stored, "vectors must have ", stored, " rows, got ",
                index_.vectors->size(0));
    return fine;
  }

  // Keeps the probes, which the placed queries chose.
  FineVectors turn_to_vectors(SearchCall<Backend>& search, int64_t stored) const {
    const FineVectors fine = vectors(stored);
    search.args.queries = call_.float32("queries", prepared_);
    search.args.metric = metric_;
    search.args.lists.centroids = nullptr;
    search.args.lists.probe_scores = nullptr;
    return fine;
  }

  // In batches of queries whose candidates fit a part of the scratch memory.
  template <class Rows>
  ScoresRowsAndIds refined(SearchCall<Backend>& search, const Rows& rows, int64_t stored) {
    Refinement second{.vectors = vectors(stored),
                      .queries = call_.float32("queries", prepared_),
                      .metric = metric_,
                      .rows = stored};
    const auto report = [&] {
      return std::tuple_cat(search.report_scores_and_rows(ScalarType::Float),
                            std::tuple(search.report_ids()));
    };
    Search first = search.args;
    const int64_t count = first.count, k = first.top.k;
    if (count == 0 || k == 0) return report();

    const int64_t most = std::max<int64_t>(first.lists.rows, 1);
    second.each = index_.refine > most / k ? most : k * index_.refine;
    const int64_t batch =
        std::clamp<int64_t>(kScratchLimit / 8 / kSlotBytes / second.each, 1, count);
    first.top = search.scratch_top(second.each, batch);
    first.top.mask = std::exchange(search.args.top.mask, nullptr);
    first.count = second.count = batch;
    second.candidates = first.top.indices;
    run<Backend>(call_, torchpq::search, first, rows);
    ScoresRowsAndIds found = report();  // while a GPU scans
    second.top = search.args.top;
    run<Backend>(call_, torchpq::refine, second);
    for (int64_t done = batch; done < count; done += batch) {
      skip(first, second, batch, search.query_bytes());
      first.count = second.count = std::min(batch, count - done);
      run<Backend>(call_, torchpq::search, first, rows);
      run<Backend>(call_, torchpq::refine, second);
    }
    return found;
  }

  static void skip(Search& first, Refinement& second, int64_t queries, int64_t query_bytes) {
    first.queries = static_cast<const char*>(first.queries) + queries * query_bytes;
    first.lists = first.lists.from_query(queries);
    first.filter.first_query += queries;
    second.queries += queries * second.vectors.dim;
    second.top.scores = static_cast<float*>(second.top.scores) + queries * second.top.k;
    second.top.indices += queries * second.top.k;
    second.top.ids += queries * second.top.k;
  }

  Call& call_;
  Index index_;
  Metric metric_;
  Tensor prepared_;
  Tensor placed_;
  std::vector<Condition> conditions_;
};

}  // namespace torchpq::ops
