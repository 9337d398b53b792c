// The conditions and the exclusion of a search op, checked.
#pragma once

#include "kernels/filter.h"
#include "ops/call.h"

namespace torchpq::ops {

using Tensors = std::vector<Tensor>;

// Condition i is columns[i] [rows], tests[i] and values[i]. Values are [V], for all queries, or
// [..., V] with the leading dimensions of `queries`.
std::vector<Condition> conditions_of(Call& call, const Tensor& queries, int64_t rows,
                                     const std::optional<Tensors>& columns,
                                     const std::optional<Tensors>& values,
                                     const std::optional<std::vector<int64_t>>& tests);

// `exclude` is shaped like the values of a condition.
Condition exclusion_of(Call& call, const Tensor& queries, const int64_t* ids,
                       const std::optional<Tensor>& exclude);

}  // namespace torchpq::ops
