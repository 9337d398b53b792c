"""Writes and reads the plain tensors of a state dict. docs/format.md describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

VERSION = 1

# How each constructor argument is stored. Text is UTF-8 bytes, and None is -1.
SETTINGS = {
    "bits": torch.int64,
    "commitment": torch.float64,
    "dim": torch.int64,
    "embedding_dim": torch.int64,
    "fitted": torch.bool,
    "has_bias": torch.bool,
    "hash_bits": torch.int64,
    "in_features": torch.int64,
    "k": torch.int64,
    "m": torch.int64,
    "metric": torch.uint8,
    "nlist": torch.int64,
    "nprobe": torch.int64,
    "num_embeddings": torch.int64,
    "out_features": torch.int64,
    "padding_idx": torch.int64,
    "refine": torch.int64,
    "rotate": torch.bool,
}


class StateError(RuntimeError):
    """Why a state cannot be loaded."""


def scalar(value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def _stored(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, str):
        return scalar(list(value.encode()), dtype)
    return scalar(-1 if value is None else value, dtype)


def header(kind: str, settings: dict[str, Any], fitted: bool) -> dict[str, Tensor]:
    return {
        "format_version": scalar(VERSION),
        "kind": _stored(kind, torch.uint8),
        **{name: _stored(value, SETTINGS[name]) for name, value in settings.items()},
        "fitted": scalar(fitted, torch.bool),
    }


class StateReader:
    """One module's part of a state dict. Every read checks what it returns."""

    def __init__(self, state: Mapping[str, Any], prefix: str) -> None:
        self._state, self._prefix = state, prefix
        self.names_read: set[str] = set()

    def tensor(self, name: str, dtype: torch.dtype | None, shape: Sequence[int | None]) -> Tensor:
        """``dtype=None`` takes any floating point, and ``None`` in ``shape`` any size."""
        value = self._state.get(self._prefix + name)
        if value is None:
            raise StateError(f"{name} is missing")
        if not isinstance(value, Tensor):
            raise StateError(f"{name} must be a tensor, got {type(value).__name__}")
        right_shape = value.dim() == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True)
        )
        if not right_shape or not (value.dtype == dtype if dtype else value.is_floating_point()):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise StateError(
                f"{name} must be {dtype or 'floating point'} [{sizes}], "
                f"got {value.dtype} {list(value.shape)}"
            )
        self.names_read.add(name)
        return value

    def integer(self, name: str, lowest: int) -> int:
        value = int(self.tensor(name, torch.int64, ()))
        if value < lowest:
            raise StateError(f"{name} must be at least {lowest}, got {value}")
        return value

    def text(self, name: str) -> str:
        return bytes(self.tensor(name, torch.uint8, [None]).tolist()).decode(errors="replace")

    def setting(self, name: str) -> Any:
        if SETTINGS[name] == torch.uint8:
            return self.text(name)
        value = self.tensor(name, SETTINGS[name], ()).item()
        return None if name == "padding_idx" and value == -1 else value

    def kind(self) -> str:
        """The module's class name. The version goes first, as a newer one may alter anything."""
        version = self.integer("format_version", 1)
        if version > VERSION:
            raise StateError(
                f"its format_version is {version}, newer than the {VERSION} that this torchpq "
                "reads; upgrade torchpq"
            )
        return self.text("kind")
