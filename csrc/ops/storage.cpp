#include "kernels/storage.h"

#include "ops/backends.h"

namespace torchpq::ops {
namespace {

using Tensors = std::vector<Tensor>;

// The number of entries in a 1-D tensor.
int64_t length(const Call& call, const char* name, const Tensor& tensor) {
  call.check_dims(name, tensor, 1, "[N]");
  return tensor.size(0);
}

const int64_t* int64s(Call& call, const char* name, const Tensor& tensor, int64_t count) {
  call.check(length(call, name, tensor) == count, name, " must have shape [", count,
             "] to fit the others, got ", Described{tensor});
  return call.int64(name, tensor);
}

int64_t list_count(const Call& call, const Tensor& ends) {
  call.check(length(call, "ends", ends) >= 1, "ends must have at least one list");
  return ends.size(0);
}

IdMap id_map_of(Call& call, const Tensor& id_map, int64_t rows) {
  const int64_t size = length(call, "id_map", id_map);
  if (size == 0) return {nullptr, 0, false};
  const bool is_wide = id_map.scalar_type() == ScalarType::Long;
  call.check(is_wide || (id_map.scalar_type() == ScalarType::Int && rows <= INT32_MAX),
             "id_map must be int64, or int32 for fewer than 2**31 rows, got ", Described{id_map});
  return {call.in_place("id_map", id_map), size, is_wide};
}

template <class Backend>
void _map_ids(const Tensor& id_map, const Tensor& held) {
  Call call("_map_ids", "id_map", id_map);
  const int64_t rows = length(call, "held", held);
  const MapIds args{id_map_of(call, id_map, rows), call.int64("held", held), rows};
  if (rows > 0) run<Backend>(call, map_ids, args);
}

TORCHPQ_REGISTER(_map_ids, "(Tensor(a!) id_map, Tensor held) -> ()")

template <class Backend>
std::tuple<Tensor, Tensor> _find_ids(const Tensor& ids, const Tensor& held, const Tensor& id_map) {
  Call call("_find_ids", "ids", ids);
  const int64_t rows = length(call, "held", held);
  const Tensor found = call.empty(shape_of(ids), ScalarType::Long);
  const Tensor misses = call.empty({2}, ScalarType::Long);
  const FindIds args{id_map_of(call, id_map, rows),
                     call.int64("held", held),
                     rows,
                     call.int64("ids", ids),
                     ids.numel(),
                     output_data<int64_t>(found),
                     output_data<int64_t>(misses)};
  run<Backend>(call, find_ids, args);
  return {found, misses};
}

TORCHPQ_REGISTER(_find_ids, "(Tensor ids, Tensor held, Tensor id_map) -> (Tensor, Tensor)")

template <class Backend>
Tensor _lists_of(const Tensor& rows, const Tensor& starts, const Tensor& ends) {
  Call call("_lists_of", "rows", rows);
  const int64_t lists = list_count(call, ends);
  Tensor found = call.empty(shape_of(rows), ScalarType::Long);
  const ListsOf args{call.int64("rows", rows), rows.numel(), int64s(call, "starts", starts, lists),
                     call.int64("ends", ends), lists,        output_data<int64_t>(found)};
  if (args.count > 0) run<Backend>(call, lists_of, args);
  return found;
}

TORCHPQ_REGISTER(_lists_of, "(Tensor rows, Tensor starts, Tensor ends) -> Tensor")

template <class Backend>
std::tuple<Tensor, Tensor> _sort_few(const Tensor& keys) {
  Call call("_sort_few", "keys", keys);
  const int64_t count = length(call, "keys", keys);
  const ScalarType dtype = keys.scalar_type();
  call.check(dtype == ScalarType::Long || dtype == ScalarType::Int,
             "keys must be int64 or int32, got ", Described{keys});
  const Tensor sorted = call.empty({count}, dtype);
  const Tensor order = call.empty({count}, ScalarType::Long);
  const SortFew args{call.dense("keys", keys, dtype), count, dtype == ScalarType::Long,
                     sorted.mutable_data_ptr(), output_data<int64_t>(order)};
  if (count > 0) run<Backend>(call, sort_few, args);
  return {sorted, order};
}

TORCHPQ_REGISTER(_sort_few, "(Tensor keys) -> (Tensor, Tensor)")

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> _place_rows(const Tensor& lists,
                                               const std::optional<Tensor>& order,
                                               const Tensor& ends, const Tensor& limits) {
  Call call("_place_rows", "lists", lists);
  const int64_t count = length(call, "lists", lists);
  const int64_t nlist = list_count(call, ends);
  const Tensor rows = call.empty({count}, ScalarType::Long);
  const Tensor new_ends = call.empty({nlist}, ScalarType::Long);
  const Tensor overflows = call.empty({}, ScalarType::Long);
  const PlaceRows args{call.int32("lists", lists),
                       order ? int64s(call, "order", *order, count) : nullptr,
                       count,
                       call.int64("ends", ends),
                       int64s(call, "limits", limits, nlist),
                       nlist,
                       output_data<int64_t>(rows),
                       output_data<int64_t>(new_ends),
                       output_data<int64_t>(overflows)};
  run<Backend>(call, place_rows, args);
  return {rows, new_ends, overflows};
}

TORCHPQ_REGISTER(_place_rows,
                 "(Tensor lists, Tensor? order, Tensor ends, Tensor limits) -> "
                 "(Tensor, Tensor, Tensor)")

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> _vacate_rows(const Tensor& rows, const Tensor& lists,
                                                const Tensor& starts, const Tensor& ends) {
  Call call("_vacate_rows", "rows", rows);
  const int64_t count = length(call, "rows", rows);
  const int64_t nlist = list_count(call, ends);
  const Tensor tails = call.empty({count}, ScalarType::Long);
  const Tensor targets = call.empty({count}, ScalarType::Long);
  const Tensor new_ends = call.empty({nlist}, ScalarType::Long);
  const VacateRows args{call.int64("rows", rows),
                        int64s(call, "lists", lists, count),
                        count,
                        int64s(call, "starts", starts, nlist),
                        call.int64("ends", ends),
                        nlist,
                        output_data<int64_t>(tails),
                        output_data<int64_t>(targets),
                        output_data<int64_t>(new_ends)};
  run<Backend>(call, vacate_rows, args);
  return {tails, targets, new_ends};
}

TORCHPQ_REGISTER(_vacate_rows,
                 "(Tensor rows, Tensor lists, Tensor starts, Tensor ends) -> "
                 "(Tensor, Tensor, Tensor)")

// `values` are converted to the column's dtype.
ColumnWrite column_write(Call& call, const Tensor& column, int64_t rows, const Tensor* values,
                         int64_t count) {
  call.check(column.dim() >= 1 && column.size(0) == rows, "columns must each have ", rows,
             " rows, got ", Described{column});
  ColumnWrite write{
      static_cast<uint8_t*>(call.in_place("columns", column)), nullptr,
      column.numel() / std::max<int64_t>(rows, 1) * static_cast<int64_t>(column.element_size())};
  if (values == nullptr) return write;
  Shape shape = shape_of(column);
  shape[0] = count;
  call.check(shape_of(*values) == shape, "values must hold ", count, " rows of the column ",
             Described{column}, ", got ", Described{*values});
  write.values = static_cast<const uint8_t*>(call.dense("values", *values, column.scalar_type()));
  return write;
}

// `values` are those of `held` and then of each column; with none, the rows are blanked. `held`
// stands apart because TorchScript drops a call that writes only to the tensors of a fresh list.
template <class Backend>
void _write_rows(const Tensor& rows, const Tensor& held, const Tensors& columns,
                 const Tensors& values, const Tensor& id_map) {
  Call call("_write_rows", "rows", rows);
  const int64_t count = length(call, "rows", rows);
  const int64_t size = length(call, "held", held);
  call.check(held.scalar_type() == ScalarType::Long, "held must be int64, got ", Described{held});
  call.check(values.empty() || values.size() == columns.size() + 1, "values must be no tensors or ",
             columns.size() + 1, ", for held and each column, got ", values.size());
  std::vector<ColumnWrite> writes;
  writes.reserve(columns.size());
  for (size_t at = 0; at < columns.size(); ++at) {
    const Tensor* given = values.empty() ? nullptr : &values[at + 1];
    writes.push_back(column_write(call, columns[at], size, given, count));
  }
  const WriteRows args{id_map_of(call, id_map, size),
                       static_cast<int64_t*>(call.in_place("held", held)),
                       size,
                       call.int64("rows", rows),
                       values.empty() ? nullptr : int64s(call, "values", values[0], count),
                       count,
                       writes.data(),
                       std::ssize(writes)};
  if (count > 0) run<Backend>(call, write_rows, args);
}

TORCHPQ_REGISTER(_write_rows,
                 "(Tensor rows, Tensor(a!) held, Tensor(b!)[] columns, Tensor[] values, "
                 "Tensor(c!) id_map) -> ()")

}  // namespace
}  // namespace torchpq::ops
