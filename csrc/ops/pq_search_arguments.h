// The arguments that pq_search and ivfpq_search share.
#pragma once

#include <utility>

#include "kernels/pq_search.h"
#include "ops/pq_arguments.h"
#include "ops/search_results.h"

namespace torchpq::ops {

inline std::pair<PqSearch, SearchResults<float>> pq_search_arguments(
    Call& call, const Tensor& queries, const Tensor& codebook, const Tensor& codes, int64_t k,
    const Text& metric, const std::optional<Tensor>& mask) {
  const CodeFormat format = codebook_format(call, codebook);
  const Codebook book = codebook_for(call, codebook, "queries", queries);
  call.check_dims("codes", codes, 2, "[N, B]");
  const auto results = search_results<float>(call, queries, codes.size(0), k, mask);
  return {{call.float32("queries", queries), book, codes_in(call, codes, format), format,
           call.metric(metric), results.top},
          results};
}

}  // namespace torchpq::ops
