"""Turns ``allow``, ``exclude``, ``where`` and ``nprobe`` into the arguments of a search op.

Nothing here may wait for a GPU, so what lies on one is checked by its dtype and shape alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpq._arguments import Array, as_id_set, as_tensor
from torchpq.nn._indexes.fields import as_values, check_mapping, converted, is_uint64, listed
from torchpq.nn._indexes.masks import allowed_rows


class Scope(NamedTuple):
    """The rows that a search looks at. csrc/kernels/filter.h says what the ops make of it."""

    mask: Tensor | None
    columns: list[Tensor]
    values: list[Tensor]  # each [V], or [..., V] with the leading dimensions of the queries
    tests: list[int]
    exclude: Tensor | None  # likewise
    nprobe: int | None
    widens: bool
    refines_all: bool


def _tests() -> list[str]:
    """In the order of ``Test`` in filter.h."""
    return ["==", "!=", "<", "<=", ">", ">=", "in", "not in", "has_all", "has_any", "has_none"]


def uploaded(label: str, x: Tensor, device: torch.device) -> Tensor:
    """``x.to(device)``, which would wait for all earlier work on a GPU."""
    if not x.is_cpu or device.type != "cuda" or torch.compiler.is_compiling():
        return x.to(device)
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript must see this test alone)
        if torch.cuda.is_current_stream_capturing():  # a replay would read freed host memory
            if x.numel() > 64:
                raise ValueError(f"{label} must be a tensor on {device} in a CUDA graph's capture")
            copy = torch.empty(x.shape, dtype=x.dtype, device=device)
            for place, number in zip(copy.view(-1), x.flatten().tolist(), strict=True):
                place.fill_(number)
            return copy
    # The caller may write to a pinned tensor of their own before it has been read.
    return (x.clone() if x.is_pinned() else x).pin_memory().to(device, non_blocking=True)


def for_each_query(label: str, values: Tensor, queries: Tensor, is_set: bool) -> Tensor:
    """``[V]`` if all queries share it, or else ``[..., V]``. V is 1 unless ``is_set``."""
    sets = values if is_set else values.unsqueeze(-1)
    if sets.dim() == 1:
        return sets
    fits, is_shared = 1 < sets.dim() <= queries.dim(), not torch.jit.is_tracing()
    if fits and is_shared:  # a trace would warn about each size that is compared, and freeze it
        for back in range(2, sets.dim() + 1):
            fits = fits and (sets.size(-back) == queries.size(-back) or sets.size(-back) == 1)
            is_shared = is_shared and sets.size(-back) == 1
    if not fits:
        wanted = "have shape [..., E]" if is_set else "be one number, or have a shape"
        raise ValueError(
            f"{label} must {wanted} with the leading dimensions of queries {list(queries.shape)}, "
            f"got {list(values.shape)}"
        )
    if is_shared:
        return sets.flatten()
    return sets.expand(list(queries.shape[:-1]) + [-1])  # noqa: RUF005


def _given_tensor(name: str, values: Any) -> Tensor:
    if torch.compiler.is_compiling() and isinstance(values, (list, tuple)):
        return torch.tensor(values)
    return as_tensor(name, values)


def _ids_on(device: torch.device, name: str, ids: Tensor) -> Tensor:
    return uploaded(name, as_id_set(name, ids, ids.device), device)


def _value_as_tensor(label: str, value: Any, column: Tensor) -> Tensor:
    """Of a number, a list or an array."""
    is_float = column.is_floating_point()
    if isinstance(value, (int, torch.SymInt)) and -(2**63) <= value < 2**63:
        return column.new_full((), value)  # type: ignore[arg-type]
    if isinstance(value, float) and is_float:
        if torch.compiler.is_compiling():  # new_full would be compiled anew for each value
            return column.new_ones(()) * value
        if abs(value) < 3e38:
            return column.new_full((), value)
    if torch.compiler.is_compiling():
        return torch.tensor(value, dtype=column.dtype if is_float else None)
    given = list(value) if isinstance(value, (set, frozenset)) else value
    return converted(label, as_values(label, given, is_float), column.dtype)


def _compared(label: str, value: Array, column: Tensor) -> Tensor:
    """``value`` in the dtype of ``column``, and on its device."""
    if not torch.jit.is_scripting():
        is_tensor = isinstance(value, Tensor)
        value = as_tensor(label, value) if is_tensor else _value_as_tensor(label, value, column)
    assert isinstance(value, Tensor)
    if value.dtype != column.dtype:
        is_readable = value.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        is_float = column.is_floating_point()
        if not is_float and (value.is_floating_point() or is_uint64(value)) and value.numel() > 0:
            raise TypeError(
                f"{label} tests an int64 field, so its tensor must hold integers that fit int64, "
                "not floats or uint64; convert it with .long()"
            )
        if is_readable or value.is_complex():
            value = converted(label, value, column.dtype)
        value = value.to(column.dtype)
    return uploaded(label, value, column.device)


def _condition(key: str, fields: dict[str, Tensor]) -> tuple[Tensor, int]:
    """The column and the number of the test that a key of ``where`` names."""
    field, _, test = key.partition(" ")
    if test not in _tests():
        raise ValueError(
            f"where has the key '{key}', which must be a field, a space and one of the tests "
            + ", ".join(_tests())
        )
    if field not in fields:
        raise ValueError(f"where has the unknown field '{field}'; {listed(fields)}")
    if test.startswith("has_") and fields[field].is_floating_point():
        raise ValueError(
            f"where has the key '{key}', but {test} needs an int64 field; the tests of a float32 "
            "one are " + ", ".join(_tests()[:-3])
        )
    return fields[field], _tests().index(test)


def where_tensors(where: dict[str, Array], fields: dict[str, Tensor]) -> dict[str, Tensor]:
    """``where`` with its values as the columns ``fields`` hold them."""
    if not torch.jit.is_scripting():
        check_mapping("where", where, '{"price <=": 20.0}')
    return {
        key: _compared(f"where['{key}']", value, _condition(key, fields)[0])
        for key, value in where.items()
    }


@torch.jit.script_if_tracing
def _not_constant(x: Tensor, queries: Tensor) -> Tensor:
    return x.to(queries.device)


def scope_of(
    queries: Tensor,
    allow: Tensor | None,
    exclude: Tensor | None,
    where: dict[str, Array] | None,
    nprobe: int | None,
    fields: dict[str, Tensor],
    id_bound: int,
    id_map: Tensor | None,
) -> Scope:
    """``fields`` are an index's columns, with ``"id"``. The last two are for ``allowed_rows``."""
    held = fields["id"]
    mask: Tensor | None = None
    columns: list[Tensor] = []
    values: list[Tensor] = []
    tests: list[int] = []
    if where is not None:
        for key, value in where_tensors(where, fields).items():
            column, test = _condition(key, fields)
            columns.append(column)
            values.append(for_each_query(f"where['{key}']", value, queries, key.endswith(" in")))
            tests.append(test)
    if allow is not None:
        if not torch.jit.is_scripting():
            allow = _given_tensor("allow", allow)
        if allow.dtype != torch.bool:
            allow = for_each_query("allow", _ids_on(held.device, "allow", allow), queries, True)
        elif allow.dim() != 1:
            raise ValueError(
                f"allow as a bool mask must be 1-D, indexed by id, got shape {list(allow.shape)}; "
                "for each query it takes ids, padded with -1"
            )
        if allow.dim() == 1:
            mask = allowed_rows(uploaded("allow", allow, held.device), held, id_bound, id_map)
        else:
            columns.append(held)
            values.append(allow)
            tests.append(_tests().index("in"))
    if len(tests) > 64:
        raise ValueError(
            f"where may have 64 entries, less one with an allow for each query; got {len(tests)}"
        )
    if exclude is not None:
        if not torch.jit.is_scripting():
            exclude = _given_tensor("exclude", exclude)
        exclude = for_each_query("exclude", _ids_on(held.device, "exclude", exclude), queries, True)
    if torch.jit.is_tracing():  # a list of constants would be made once, and the op empties it
        columns = [_not_constant(x, queries) for x in columns]
        values = [_not_constant(x, queries) for x in values]
    widens = mask is not None or len(tests) > 0
    return Scope(mask, columns, values, tests, exclude, nprobe, widens, False)
