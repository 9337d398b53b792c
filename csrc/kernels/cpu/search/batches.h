// Cuts the queries of a search into batches, and says how threads share them.
#pragma once

#include "kernels/cpu/search/driver.h"

namespace torchpq::TORCHPQ_SET {

struct Batches {
  int64_t count;
  // With one worker, all threads join in each batch. With more, each searches batches by itself.
  int64_t workers;
  int64_t method;  // the one that several workers use
};

// `rows` are those of a flat search that pass for all queries.
Batches plan_batches(const CpuContext& context, const Search& args, int64_t rows, int64_t k,
                     std::span<Method* const> methods);

}  // namespace torchpq::TORCHPQ_SET
