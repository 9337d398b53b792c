"""Fields are columns of the storage, under a prefix that keeps their names apart from all others.
This file turns what users bring into values that such a column holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpq._arguments import Array, as_tensor


def column_name(field: str) -> str:
    """A saved script cannot name a module outside ASCII."""
    return f"field_{field}" if field.isascii() else f"field0x{field.encode().hex()}"


def listed(fields: dict[str, Tensor]) -> str:
    if len(fields) == int("id" in fields):
        return "this index has no fields but id; declare others with the constructor's fields="
    return "this index's fields are " + ", ".join(list(fields.keys()))


def check_mapping(name: str, given: Any, example: str) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict such as {example}, got {type(given).__name__}")
    for key in given:
        if not isinstance(key, str):
            raise TypeError(f"{name} must have strings for keys, as in {example}, got {key!r}")


def _overflow(label: str, value: str, is_float: bool) -> str:
    kind = "float32, which holds up to 3.4e38" if is_float else "int64, from -2**63 to 2**63 - 1"
    return f"{label} has the value {value}, which overflows {kind}"


def _integers_in(values: Any) -> list[int]:
    if isinstance(values, (list, tuple)):
        return [number for item in values for number in _integers_in(item)]
    return [values] if isinstance(values, int) else []


def as_values(label: str, values: Any, is_float: bool) -> Tensor:
    """``as_tensor``, but that a Python integer is never changed on its way into an int64 field."""
    try:
        tensor = as_tensor(label, values)
    except TypeError:
        if not (wide := [it for it in _integers_in(values) if not -(2**63) <= it < 2**63]):
            raise
        if is_float and max(map(abs, wide)) < 2**128:
            return torch.tensor(values, dtype=torch.float64, device="cpu")
        raise ValueError(_overflow(label, str(max(wide, key=abs)), is_float)) from None
    if tensor.is_floating_point() and not is_float:
        for number in _integers_in(values):
            if float(number) != number:
                raise ValueError(f"{label} would round {number}; pass integers that fit int64 only")
    return tensor


def converted(label: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """``values`` as int64 or float32, if that can hold them. Only floats and uint64 are read."""
    if values.is_complex():
        raise TypeError(f"{label} must be real, got a complex tensor")
    result, is_float = values.detach().to(dtype), dtype == torch.float32
    if is_float and values.dtype == torch.float64:
        is_bad = result.isinf() & values.isfinite()
    elif not is_float and values.is_floating_point():
        values = values.detach().double()
        is_bad = values != values.round()
        if bool(is_bad.any()):
            raise ValueError(
                f"{label} has the value {float(values.masked_select(is_bad)[0])}, but the field is "
                "int64 and takes whole numbers; round it, or declare the field as torch.float32"
            )
        is_bad = (values < -(2.0**63)) | (values >= 2.0**63)
    elif not is_float and is_uint64(values):
        is_bad = result < 0
    else:
        return result
    if bool(is_bad.any()):
        raise ValueError(
            _overflow(label, str(float(values.double().masked_select(is_bad)[0])), is_float)
        )
    return result


def is_uint64(values: Tensor) -> bool:
    """TorchScript has no name for that dtype."""
    return values.element_size() == 8 and not values.is_signed()


def checked_fields(
    given: dict[str, Array] | None, fields: dict[str, Tensor], shape: list[int], needs_all: bool
) -> dict[str, Tensor]:
    """The values for vectors of ``shape``, flat and otherwise like the columns ``fields``."""
    if given is None and needs_all:
        given = {}
    if not torch.jit.is_scripting():
        check_mapping("fields", given, '{"price": prices}')
    assert given is not None
    count, checked = 1, torch.jit.annotate(dict[str, Tensor], {})
    for size in shape:
        count *= size
    for name, values in given.items():
        if name == "id":
            raise ValueError(f"the field 'id' holds the ids, and cannot be set; {listed(fields)}")
        if name not in fields:
            raise ValueError(f"fields has the unknown field '{name}'; {listed(fields)}")
        label, like = f"field '{name}'", fields[name]
        if not torch.jit.is_scripting():
            values = as_values(label, values, like.is_floating_point())
        assert isinstance(values, Tensor)
        is_flat = values.dim() == 0 or (values.dim() == 1 and values.numel() == count)
        if not is_flat and list(values.shape) != shape:
            raise ValueError(
                f"{label} must have shape {shape}, one value a vector, or be one number for all; "
                f"got {list(values.shape)}"
            )
        values = converted(label, values, like.dtype).to(like.device)
        checked[name] = values.flatten().expand(count)
    for name in fields.keys():  # noqa: SIM118  (TorchScript cannot loop over a dict)
        if needs_all and name not in given:
            raise ValueError(f"add needs every field, but '{name}' is missing; {listed(fields)}")
    return checked
