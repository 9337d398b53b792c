// The outputs that the search ops share.
#pragma once

#include <tuple>
#include <type_traits>

#include "ops/call.h"

namespace torchpq::ops {

using ScoresAndRows = std::tuple<Tensor, Tensor>;

template <class Score>
struct SearchResults {
  ScoresAndRows tensors;
  TopK<Score> top;

  bool empty() const { return top.queries == 0 || top.k == 0; }
};

template <class Score>
SearchResults<Score> search_results(Call& call, const Tensor& queries, int64_t rows, int64_t k,
                                    const std::optional<Tensor>& mask) {
  call.check(k >= 0, "k must be at least 0, got ", k);
  call.check(rows <= kMaxSearchRows, "a search takes at most 2**32 - 1 rows, got ", rows);
  const bool* allowed = call.mask(mask, rows);
  const Shape shape = with_last(queries, {k});
  const Tensor scores =
      call.empty(shape, std::is_same_v<Score, float> ? ScalarType::Float : ScalarType::Int);
  const Tensor indices = call.empty(shape, ScalarType::Long);
  return {{scores, indices},
          {row_count(queries), rows, k, allowed, output_data<Score>(scores),
           output_data<int64_t>(indices)}};
}

}  // namespace torchpq::ops
