// The lists and the selection of a search op, whatever its kind of row.
#pragma once

#include <tuple>

#include "kernels/search.h"
#include "ops/backends.h"

namespace torchpq::ops {

using ScoresAndRows = std::tuple<Tensor, Tensor>;
using ScoresRowsAndIds = std::tuple<Tensor, Tensor, Tensor>;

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
    call_.check(nprobe >= 0, "nprobe must be at least 0, got ", nprobe);
    Lists& lists = args.lists;
    lists.nprobe = std::min(nprobe, lists.count);
    const int64_t pairs = args.count * lists.nprobe;
    if (pairs == 0 || args.top.k == 0) return;
    auto* probes =
        static_cast<int64_t*>(call_.scratch(pairs * int64_t{sizeof(int64_t) + sizeof(float)}));
    const TopK top{lists.nprobe, probes + pairs, probes};
    run<Backend>(call_, search, Search{args.queries, args.count, args.metric, {lists.count}, top},
                 Points{{lists.centroids, Dtype::kFloat32}, queries_.size(-1)});
    lists.probes = probes;
  }

  // The lists of an index, probed. A flat one has no bounds, at most one centroid, and `count` rows
  // in use. Returns the tensor of report_ids().
  Tensor open_index(const Tensor& ids, const std::optional<Tensor>& centroids,
                    const std::optional<Tensor>& starts, const std::optional<Tensor>& ends,
                    int64_t nprobe, int64_t count) {
    call_.check(count >= 0 && count <= args.lists.rows, "count must be 0 to ", args.lists.rows,
                ", got ", count);
    if (centroids && starts && ends) {
      set_lists(*centroids, *starts, *ends);
      probe(nprobe);
      return report_ids(ids);
    }
    if (centroids) set_centroids(*centroids);
    call_.check(!starts && !ends && args.lists.count == 1,
                "centroids, list_starts and list_ends must come together, but for one centroid");
    Tensor found = report_ids(ids);
    args.lists.rows = count;
    return found;
  }

  // Returns the tensor that top_k() will fill with the entries of `ids` for the rows found.
  Tensor report_ids(const Tensor& ids) {
    call_.check_dims("ids", ids, 1, "[N]");
    call_.check_width("ids", ids, args.lists.rows, "one entry for each row");
    args.top.row_ids = call_.int64("ids", ids);
    return result(ScalarType::Long, args.top.ids);
  }

  template <class Rows>
  ScoresAndRows top_k(const Rows& rows) {
    const bool is_float = args.metric != Metric::kHamming;
    const Tensor scores = result(is_float ? ScalarType::Float : ScalarType::Int, args.top.scores);
    const Tensor indices = result(ScalarType::Long, args.top.indices);
    if (args.count > 0 && args.top.k > 0) run<Backend>(call_, search, args, rows);
    return {scores, indices};
  }

  Search args{};

 private:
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

}  // namespace torchpq::ops
