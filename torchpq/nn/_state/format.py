"""Writes and reads the plain tensors of a state dict. docs/format.md describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpq._arguments import is_distributed
from torchpq.nn._state.settings import Setting

VERSION = 2


class StateError(RuntimeError):
    """Why a state cannot be loaded."""


def check_version(version: int) -> None:
    if version > VERSION:
        raise StateError(
            f"its format_version is {version}, newer than the {VERSION} that this torchpq reads; "
            "upgrade torchpq"
        )


def finite(name: str, saved: Tensor, dtype: torch.dtype) -> Tensor:
    value: Any = saved if saved.dtype == dtype else saved.detach().to(dtype)
    if not bool((value.to_local() if is_distributed(value) else value).isfinite().all()):
        raise StateError(f"{name} must be finite in {dtype}, but holds NaN or infinity")
    return value


def stored(value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    value = list(str(value).encode()) if dtype == torch.uint8 else -1 if value is None else value
    return torch.tensor(value, dtype=dtype, device="cpu")


class StateReader:
    """One module's part of a state dict. Every read checks what it returns."""

    def __init__(self, state: Mapping[str, Any], prefix: str) -> None:
        self._state, self._prefix = state, prefix
        self.implied: dict[str, Tensor] = {}  # what an older format lacks

    def tensor(self, name: str, dtype: torch.dtype, shape: Sequence[int | None]) -> Tensor:
        """``None`` in ``shape`` takes any size. Floating point comes in the precision that it was
        saved in: any for float32 and float64, and either half precision for float16."""
        value = self._state.get(self._prefix + name, self.implied.get(name))
        if value is None:
            raise StateError(f"{name} is missing")
        if not isinstance(value, Tensor):
            raise StateError(f"{name} must be a tensor, got {type(value).__name__}")
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            got = "meta" if value.is_meta else "nested" if value.is_nested else value.layout
            raise StateError(f"{name} must be a dense tensor with data, got a {got} one")
        right_shape = value.dim() == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True)
        )
        is_cast = dtype.is_floating_point and value.is_floating_point()
        is_cast = is_cast and (dtype.itemsize > 2 or value.itemsize == 2)
        if not right_shape or not (value.dtype == dtype or is_cast):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise StateError(
                f"{name} must be {dtype} [{sizes}], got {value.dtype} {list(value.shape)}"
            )
        return value

    def like(self, name: str, own: Tensor) -> Tensor:
        return self.tensor(name, torch.float32 if own.is_floating_point() else own.dtype, own.shape)

    def integer(self, name: str, lowest: int) -> int:
        value = int(self.tensor(name, torch.int64, ()))
        if value < lowest:
            raise StateError(f"{name} must be at least {lowest}, got {value}")
        return value

    def text(self, name: str) -> str:
        return bytes(self.tensor(name, torch.uint8, [None]).tolist()).decode(errors="replace")

    def setting(self, name: str, setting: Setting) -> Any:
        is_left_out = setting.is_optional and self._prefix + name not in self._state
        if self.integer("format_version", 1) < setting.since or is_left_out:
            return setting.checked(name, setting.default)
        is_text = setting.dtype == torch.uint8
        value = self.text(name) if is_text else self.tensor(name, setting.dtype, ()).item()
        is_none = value == -1 and (setting.default is None or setting.takes_none)
        try:
            return setting.checked(name, None if is_none else value)
        except (TypeError, ValueError) as error:
            raise StateError(error) from None

    def kind(self) -> str:
        """The module's class name. The version goes first, as a newer one may alter anything."""
        check_version(self.integer("format_version", 1))
        return self.text("kind")
