"""The kinds of setting. A class declares one by annotating an argument of its constructor, which
gives its name and default; checking, saving, loading and ``repr`` follow from that."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch

from torchpq._arguments import checked_int


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype  # in a state, where text is UTF-8 and None is -1
    checked: Callable[[str, Any], Any]
    may_change: Callable[[Any], bool] = lambda value: False  # from and to values that pass this
    follows_state: bool = False  # fixed, except that a load takes it from the state
    since: int = 1  # the first format version that has it; an older state means the default
    is_optional: bool = False  # a state leaves it out where it has its default
    takes_none: bool = False  # although that is not its default
    as_text: Callable[[Any], str] = str  # for uint8; `checked` takes that text too
    default: Any = inspect.Parameter.empty

    def __repr__(self) -> str:
        return "Setting"  # help() prints it for each argument of a constructor

    def is_left_out(self, value: Any) -> bool:
        return self.is_optional and value == self.checked("", self.default)


def integer(lowest: int, highest: int | None = None, **others: Any) -> Setting:
    return Setting(
        torch.int64, lambda name, value: checked_int(name, value, lowest, highest), **others
    )


def _number_among(*choices: int, **others: Any) -> Setting:
    def checked(name: str, value: Any) -> int:
        if checked_int(name, value, -(2**63)) not in choices:
            first = ", ".join(map(str, choices[:-1]))
            raise ValueError(f"{name} must be {first} or {choices[-1]}, got {value}")
        return int(value)

    return Setting(torch.int64, checked, **others)


def _integer_or_none(lowest: int, **others: Any) -> Setting:
    def checked(name: str, value: Any) -> int | None:
        return None if value is None else checked_int(name, value, lowest)

    return Setting(torch.int64, checked, **others)


def _one_of(*words: str, **others: Any) -> Setting:
    def checked(name: str, value: Any) -> str:
        if value not in words:
            first = ", ".join(f'"{word}"' for word in words[:-1])
            raise ValueError(f'{name} must be {first} or "{words[-1]}", got {value!r}')
        return str(value)

    return Setting(torch.uint8, checked, **others)


def _checked_decay(name: str, value: Any) -> float | None:
    if value is not None and not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be None, or at least 0 and below 1, got {value}")
    return None if value is None else float(value)


def _checked_precision(name: str, value: Any) -> torch.dtype:
    """A state names it in text."""
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        if str(value) == str(dtype):
            return dtype
    raise ValueError(
        f"{name} must be torch.float32, torch.float16 or torch.bfloat16, got {value!r}"
    )


class _ReadOnly(Mapping[str, torch.dtype]):
    """Unlike ``MappingProxyType``, it can be pickled."""

    def __init__(self, entries: dict[str, torch.dtype]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> torch.dtype:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


def _fields_as_text(fields: Mapping[str, torch.dtype]) -> str:
    return ",".join(f"{name}:{dtype}" for name, dtype in fields.items())


def _checked_fields(name: str, value: Any) -> Mapping[str, torch.dtype]:
    dtypes = {str(dtype): dtype for dtype in (torch.int64, torch.float32)}
    if isinstance(value, str) and ":" in value:
        value = dict(entry.partition(":")[::2] for entry in value.split(","))
    if not (value is None or isinstance(value, Mapping)):
        raise TypeError(f'{name} must be a dict such as {{"price": torch.float32}}, got {value!r}')
    fields = dict(value or {})
    for field, dtype in fields.items():
        if not isinstance(field, str) or not field.isidentifier():
            raise ValueError(f"{name} must have identifiers for names, got {field!r}")
        if field == "id":
            raise ValueError(f"{name} cannot declare 'id', which every index has as a field")
        if str(dtype) not in dtypes:
            raise ValueError(f"field {field!r} must be torch.int64 or torch.float32, got {dtype!r}")
    return _ReadOnly({str(field): dtypes[str(dtype)] for field, dtype in fields.items()})


def _checked_weight(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


Size = Annotated[int, integer(1)]
Count = Annotated[int, integer(1, follows_state=True)]
Bits = Annotated[int, integer(1, 16)]
ScalarBits = Annotated[int, _number_among(4, 8)]
ChannelBits = Annotated[int, _number_among(4, 2, 1)]
Precision = Annotated[torch.dtype, Setting(torch.uint8, _checked_precision)]
Results = Annotated[int, integer(0, may_change=lambda _: True)]
Probes = Annotated[int, integer(1, may_change=lambda _: True)]
Refine = Annotated[int, integer(0, may_change=bool)]  # at 0 there are no vectors to refine by
RefineBits = Annotated[int, _number_among(16, 8, since=2)]
Width = Annotated[int | None, _integer_or_none(1, since=2)]
Flag = Annotated[bool, Setting(torch.bool, lambda _, value: bool(value))]
Switch = Annotated[bool, Setting(torch.bool, lambda _, value: bool(value), lambda _: True, since=2)]
Metric = Annotated[str, _one_of("l2", "ip", "cosine")]
BitOrder = Annotated[str, _one_of("big", "little", since=2, is_optional=True)]
Weight = Annotated[float, Setting(torch.float64, _checked_weight, lambda _: True)]
Fields = Annotated[
    Mapping[str, torch.dtype] | None,
    Setting(torch.uint8, _checked_fields, since=2, is_optional=True, as_text=_fields_as_text),
]
Row = Annotated[int | None, _integer_or_none(0)]
Axis = Annotated[int, integer(-64, 63)]
Distance = Annotated[str, _one_of("l2", "cosine")]
Decay = Annotated[
    float | None, Setting(torch.float64, _checked_decay, lambda it: it is not None, takes_none=True)
]
Unsaved = Annotated[Any, None]  # an argument that belongs to the process, and is no setting


def declared_by(kind: type) -> dict[str, Setting]:
    return {
        name: replace(argument.annotation.__metadata__[0], default=argument.default)
        for name, argument in inspect.signature(kind).parameters.items()
        if argument.annotation is not Unsaved
    }
