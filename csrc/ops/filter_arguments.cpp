#include "ops/filter_arguments.h"

#include <torch/csrc/stable/ops.h>

namespace torchpq::ops {
namespace {

bool is_expanded_from_one_row(const Tensor& values) {
  for (int64_t dim = 0; dim + 1 < values.dim(); ++dim) {
    if (values.size(dim) != 1 && (values.size(dim) == 0 || values.stride(dim) != 0)) return false;
  }
  return true;
}

// Fills in the values of a condition, whose dtype is settled.
void set_values(Call& call, const Tensor& queries, const char* name, Tensor values,
                Condition& condition) {
  call.check(
      values.dim() == 1 || (values.dim() > 1 && with_last(values, {}) == with_last(queries, {})),
      name, " must have shape [V], or [..., V] with the leading dimensions of queries, ",
      Described{queries}, ", got ", Described{values});
  condition.width = values.size(-1);
  call.check(condition.width <= INT32_MAX, name, " must hold below 2**31 values for a query, got ",
             Described{values});
  condition.is_shared = is_expanded_from_one_row(values);
  // The row is a view, so its memory outlives it.
  if (condition.is_shared && !values.is_contiguous()) {
    while (values.dim() > 1) values = torch::stable::select(values, 0, 0);
  }
  if (condition.is_float) {
    condition.values = call.float32(name, values);
  } else {
    condition.values = call.int64(name, values);
  }
}

Condition condition_of(Call& call, const Tensor& queries, int64_t rows, size_t index,
                       const Tensor& column, const Tensor& values, int64_t test) {
  const std::string place = std::string("[").append(std::to_string(index)).append("]");
  const std::string column_name = "columns" + place, values_name = "values" + place;
  const bool is_float = column.scalar_type() == ScalarType::Float;
  call.check((is_float || column.scalar_type() == ScalarType::Long) && column.dim() == 1 &&
                 column.size(0) == rows,
             column_name, " must be int64 or float32 [", rows, "], one entry for each row, got ",
             Described{column});
  const auto last = static_cast<int64_t>(is_float ? Test::kNotIn : Test::kHasNone);
  call.check(test >= 0 && test <= last, "tests", place, " must be 0 to ", last, " for ",
             Described{column}, ", got ", test);
  call.check(values.scalar_type() == column.scalar_type(), values_name, " must be of the dtype of ",
             column_name, ", ", Described{column}, ", got ", Described{values});

  Condition condition{};
  condition.test = static_cast<Test>(test);
  condition.is_float = is_float;
  if (is_float) {
    condition.column = call.float32(column_name.c_str(), column);
  } else {
    condition.column = call.int64(column_name.c_str(), column);
  }
  set_values(call, queries, values_name.c_str(), values, condition);
  call.check(condition.width == 1 || condition.test == Test::kIn || condition.test == Test::kNotIn,
             values_name, " must have a last dimension of 1 unless it is a set, got ",
             Described{values});
  return condition;
}

}  // namespace

std::vector<Condition> conditions_of(Call& call, const Tensor& queries, int64_t rows,
                                     const std::optional<Tensors>& columns,
                                     const std::optional<Tensors>& values,
                                     const std::optional<std::vector<int64_t>>& tests) {
  const auto length = [](const auto& list) { return list ? list->size() : 0; };
  const size_t count = length(columns);
  call.check(length(values) == count && length(tests) == count,
             "columns must be as many as values and tests, got ", count, ", ", length(values),
             " and ", length(tests));
  call.check(count <= kMostConditions, "columns must be at most ", kMostConditions, ", got ",
             count);
  std::vector<Condition> conditions;
  if (!columns || !values || !tests) return conditions;
  conditions.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    conditions.push_back(
        condition_of(call, queries, rows, i, (*columns)[i], (*values)[i], (*tests)[i]));
  }
  return conditions;
}

Condition exclusion_of(Call& call, const Tensor& queries, const int64_t* ids,
                       const std::optional<Tensor>& exclude) {
  Condition exclusion{};
  if (!exclude) return exclusion;
  exclusion.column = ids;
  exclusion.test = Test::kNotIn;
  set_values(call, queries, "exclude", *exclude, exclusion);
  return exclusion;
}

}  // namespace torchpq::ops
