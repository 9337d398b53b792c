// The rows, the lists and the selection of a search op, checked.
#pragma once

#include <tuple>

#include "kernels/search.h"
#include "ops/backends.h"
#include "ops/code_arguments.h"

namespace torchpq::ops {

using ScoresAndRows = std::tuple<Tensor, Tensor>;
using ScoresRowsAndIds = std::tuple<Tensor, Tensor, Tensor>;

constexpr int64_t kSlotBytes = sizeof(int64_t) + sizeof(float);

// A flat search of `rows` rows, until it is given lists. The width of queries is checked already.
template <class Backend>
class SearchCall {
 public:
  SearchCall(Call& call, const Tensor& queries, int64_t rows, int64_t k, Metric metric,
             const std::optional<Tensor>& mask)
      : call_(call), queries_(queries) {
    call.check(k >= 0, "k must be at least 0, got ", k);
    call.check(rows <= kMaxSearchRows, "a search takes at most 2**32 - 1 rows, got ", rows);
    args = {nullptr, row_count(queries), metric, {rows}, {k, {}, {}, call.mask(mask, rows)}};
    if (metric == Metric::kHamming) {
      args.queries = call.binary_codes("queries", queries);
    } else {
      args.queries = call.float32("queries", queries);
    }
  }

  void set_centroids(const Tensor& centroids) {
    call_.check_dims("centroids", centroids, 2, "[L, D]");
    call_.check_width("centroids", centroids, queries_.size(-1), "that of the rows");
    args.lists.count = centroids.size(0);
    args.lists.centroids = call_.float32("centroids", centroids);
  }

  void set_lists(const Tensor& centroids, const Tensor& starts, const Tensor& ends) {
    set_centroids(centroids);
    args.lists.starts = list_bounds("list_starts", starts);
    args.lists.ends = list_bounds("list_ends", ends);
  }

  void set_probes(const Tensor& probes) {
    call_.check(probes.dim() >= 1 && with_last(probes, {}) == with_last(queries_, {}),
                "probes must have shape [..., P] with the leading dimensions of queries, ",
                Described{queries_}, ", got ", Described{probes});
    args.lists.probes = call_.int64("probes", probes);
    args.lists.nprobe = probes.size(-1);
  }

  // Gives each query the lists of its best centroids.
  void probe(int64_t nprobe) {
    set_nprobe(nprobe);
    Lists& lists = args.lists;
    if (args.count * lists.nprobe == 0 || args.top.k == 0) return;
    const TopK top = scratch_top(lists.nprobe);
    const Metric metric = args.metric == Metric::kCosine ? Metric::kIp : args.metric;
    run<Backend>(call_, search, Search{args.queries, args.count, metric, {lists.count}, top},
                 Points{{lists.centroids, Dtype::kFloat32}, queries_.size(-1)});
    lists.probes = top.indices;
    lists.probe_scores = static_cast<const float*>(top.scores);
  }

  // Leaves it to the search to choose the lists, by how many of their rows pass.
  void probe_at_least(int64_t nprobe) {
    set_nprobe(nprobe);
    if (args.lists.count > 0) args.filter.centroids = args.lists.centroids;
  }

  // Room for k results of `count` queries, or of all, that no caller will see.
  TopK scratch_top(int64_t k, std::optional<int64_t> count = {}) {
    const int64_t slots = count.value_or(args.count) * k;
    auto* indices = static_cast<int64_t*>(call_.scratch(slots * kSlotBytes));
    return {k, indices + slots, indices};
  }

  void set_ids(const Tensor& ids, int64_t rows) {
    call_.check_dims("ids", ids, 1, "[N]");
    call_.check_width("ids", ids, rows, "one entry for each row");
    args.top.row_ids = call_.int64("ids", ids);
  }

  // Returns the tensor that the search will fill with the ids of the rows found.
  Tensor report_ids() { return result(ScalarType::Long, args.top.ids); }

  ScoresAndRows report_scores_and_rows(ScalarType scores) {
    return {result(scores, args.top.scores), result(ScalarType::Long, args.top.indices)};
  }

  template <class Rows>
  ScoresAndRows top_k(const Rows& rows) {
    const bool is_float = args.metric != Metric::kHamming;
    ScoresAndRows found = report_scores_and_rows(is_float ? ScalarType::Float : ScalarType::Int);
    if (args.count > 0 && args.top.k > 0) run<Backend>(call_, search, args, rows);
    return found;
  }

  template <class Rows>
  Tensor count(const Rows& rows, const Tensor& thresholds) {
    const Shape leading = with_last(queries_, {});
    call_.check(shape_of(thresholds) == leading,
                "thresholds must have the leading dimensions of queries, ", Described{queries_},
                ", got ", Described{thresholds});
    args.top.thresholds = call_.float32("thresholds", thresholds);
    Tensor counts = call_.empty(leading, ScalarType::Long);
    args.top.counts = output_data<int64_t>(counts);
    if (args.count > 0) run<Backend>(call_, search, args, rows);
    return counts;
  }

  int64_t query_bytes() const {
    return queries_.size(-1) * (args.metric == Metric::kHamming ? 1 : int64_t{sizeof(float)});
  }

  Search args{};

 private:
  void set_nprobe(int64_t nprobe) {
    call_.check(nprobe >= 0, "nprobe must be at least 0, got ", nprobe);
    args.lists.nprobe = std::min(nprobe, args.lists.count);
  }

  const int64_t* list_bounds(const char* name, const Tensor& bounds) {
    call_.check_dims(name, bounds, 1, "[L]");
    call_.check_width(name, bounds, args.lists.count, "one entry for each centroid");
    return call_.int64(name, bounds);
  }

  template <class T>
  Tensor result(ScalarType dtype, T*& data) {
    Tensor tensor = call_.empty(with_last(queries_, {args.top.k}), dtype);
    data = output_data<T>(tensor);
    return tensor;
  }

  Call& call_;
  const Tensor& queries_;
};

inline Points plain_points(Call& call, const Tensor& queries, const Tensor& points) {
  call.check(points.dim() == 2 && points.size(1) >= 1,
             "points must have shape [N, D] with D >= 1, got ", Described{points});
  call.check_width("queries", queries, points.size(1), "that of points, which are [N, D]");
  return {call.floats("points", points), points.size(1)};
}

inline PqCodes pq_codes(Call& call, const Tensor& queries, const Tensor& codebook,
                        const Tensor& codes) {
  const CodeFormat format = codebook_format(call, codebook);
  const Codebook book = codebook_for(call, codebook, "queries", queries);
  call.check_dims("codes", codes, 2, "[N, B]");
  return {codes_in(call, codes, format), format, book};
}

inline Bits bits_in(Call& call, const char* name, const Tensor& queries, const Tensor& codes) {
  // Distances are int32, and its largest value marks an empty slot.
  call.check(codes.dim() == 2 && codes.size(1) >= 1 && codes.size(1) <= INT32_MAX / 8,
             "codes must have shape [N, B] with 1 <= B < 2**28, got ", Described{codes});
  call.check_width(name, queries, codes.size(1), "that of codes");
  return {call.binary_codes("codes", codes), codes.size(1)};
}

inline FineVectors fine_vectors(Call& call, const Tensor& queries, const Tensor& vectors,
                                const Tensor& scales, const Tensor& center) {
  const bool is_half = vectors.scalar_type() == ScalarType::Half;
  call.check(vectors.dim() == 2 && vectors.size(1) >= 1 &&
                 (is_half || vectors.scalar_type() == ScalarType::Byte),
             "vectors must be float16 or uint8 [N, D] with D >= 1, got ", Described{vectors});
  call.check_width("queries", queries, vectors.size(1), "that of vectors");
  call.check_dims("vector_scales", scales, 1, "[N]");
  call.check_width("vector_scales", scales, vectors.size(0), "one entry for each row of vectors");
  call.check_dims("vector_center", center, 1, "[D]");
  call.check_width("vector_center", center, vectors.size(1), "that of vectors");
  return {.values = is_half ? call.floats("vectors", vectors).data : call.bytes("vectors", vectors),
          .bits = is_half ? 16 : 8,
          .dim = vectors.size(1),
          .scales = call.float32("vector_scales", scales),
          .centre = call.float32("vector_center", center)};
}

}  // namespace torchpq::ops
