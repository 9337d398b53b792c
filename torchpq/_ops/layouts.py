"""Layouts such as ``"float [..., M * dsub]"``, by which a fake kernel checks and makes tensors.

A layout is a dtype and sizes. A size has the value that it had where it first came, or follows from
others; ``_`` is any. ``...`` stands for leading dimensions that are the same everywhere, ``...?``
for those or none, and ``*`` for ones that broadcast. The layout of a list holds for each tensor.
A primed size is that of a second codebook. An output of "float" has the dtype of the first argument
if that is one, or else of the first such layout, and "real" at least float32. A "distance" is
int32, or float32 once refined.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SCALAR_BYTES = "ceil(D * bits / 8)"
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_DTYPES = {
    "float": _FLOATS,
    "real": (*_FLOATS, torch.float64),
    "fine": (torch.float16, torch.uint8),
    "float_or_bits": (*_FLOATS, torch.uint8),
    "field": (torch.int64, torch.float32),
    "distance": (torch.int32, torch.float32),
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_DERIVED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "M * dsub": lambda sizes: sizes["M"] * sizes["dsub"],
    "M' * dsub'": lambda sizes: sizes["M'"] * sizes["dsub'"],
    "G * H": lambda sizes: sizes["G * H"] // sizes["H"] * sizes["H"],
    "S * M": lambda sizes: sizes["S"] * sizes["M"],
    "candidates": lambda _: 8,
    "one": lambda _: 1,
    "W / M": lambda sizes: sizes["W"] // sizes["M"],
    "ceil(M * bits / 8)": lambda sizes: (sizes["M"] * sizes["bits"] + 7) // 8,
    "ceil(M' * bits' / 8)": lambda sizes: (sizes["M'"] * sizes["bits'"] + 7) // 8,
    SCALAR_BYTES: lambda sizes: (sizes["D"] * sizes["bits"] + 7) // 8,
    "ceil(W / 8)": lambda sizes: (sizes["W"] + 7) // 8,
}
_NOT_EMPTY = "B", "C", "D", "H", "M", "M'", "Q", "dsub", "dsub'"
_RANGES = {
    **dict.fromkeys(("k", "nprobe", "count", "refine"), (0, None)),
    **dict.fromkeys(("m", "dim"), (1, 2**31 - 1)),
    "bits": (1, 16),
}


class Layout:
    def __init__(self, text: str) -> None:
        self.text, (self.dtype, _, shape) = text, text.partition(" ")
        self.sizes = shape[1:-1].split(", ")
        self.may_be_shared = self.sizes[0] == "...?"
        has_leading = self.sizes[0] in ("...", "...?", "*")
        self.leading = self.sizes.pop(0).removesuffix("?") if has_leading else None
        self.sizes = [size for size in self.sizes if size]
        self.dtypes = _DTYPES.get(self.dtype) or (getattr(torch, self.dtype),)


class FakeCall:
    """Sizes may be symbolic, so they are compared by ``torch._check``."""

    def __init__(self, op: str, arguments: dict[str, Any]) -> None:
        self.op, self.sizes = op, dict(arguments)
        self.aliases: dict[str, str] = {}
        self.first_name, self.first = next(iter(arguments.items()))
        for name, symbol in (("m", "M"), ("dim", "D")):
            if name in arguments:
                self.sizes[symbol] = arguments[name]
        for name, (lowest, highest) in _RANGES.items():
            if (value := arguments.get(name)) is not None:
                holds = (value >= lowest) & (highest is None or value <= highest)
                self.check(
                    holds, name, f"{lowest} to {highest}" if highest else "at least 0", value
                )
        if isinstance(scale := arguments.get("scale"), float):
            self.check(math.isfinite(scale), "scale", "finite", scale)
        metric = arguments.get("metric", "l2")
        is_of_index = "vectors" in arguments or "upstream" in arguments
        is_known = metric in ("l2", "ip") or (is_of_index and metric == "cosine")
        self.check(is_known, "metric", '"l2" or "ip"', f'"{metric}"')

    def check(self, holds: Any, name: str, wanted: str, got: Any) -> None:
        def message() -> str:
            shown = f"{got.dtype} {list(got.shape)}" if isinstance(got, Tensor) else got
            return f"torchpq::{self.op}: {name} must be {wanted}, got {shown}"

        torch._check(holds, message)

    def take(self, name: str, x: Tensor, layout: Layout) -> None:
        if x.device != self.first.device:
            pair = sorted(
                [(name, x), (self.first_name, self.first)], key=lambda it: not it[1].is_meta
            )
            (stray, there), (other, here) = pair
            self.check(False, stray, f"on {here.device} like {other}", there.device)
        spare = x.dim() - len(layout.sizes)
        has_rank = spare >= 0 if layout.leading else spare == 0
        self.check(has_rank and x.dtype in layout.dtypes, name, layout.text, x)
        if name == self.first_name or layout.dtype not in self.sizes:
            self.sizes[layout.dtype] = x.dtype
        leading = self.sizes.setdefault(layout.leading or "", x.shape[:spare])
        if layout.leading == "*":
            self.sizes["*"] = torch.broadcast_shapes(leading, x.shape[:spare])
        elif spare > 0 or not layout.may_be_shared:
            wanted = f"{layout.text} with the leading dimensions of {self.first_name}"
            self.check(len(leading) == spare, name, wanted, x)
            for known, size in zip(leading, x.shape, strict=False):
                self.check(size == known, name, wanted, x)
        for written, size in zip(layout.sizes, x.shape[spare:], strict=True):
            if written == "_":
                continue
            symbol = self.aliases.get(written, written)
            self.sizes.setdefault(symbol, size)
            self.check(size == self._size(symbol), name, f"{layout.text} to fit the others", x)
            if symbol in _NOT_EMPTY:
                self.check(size >= 1, name, f"{layout.text} with {symbol} >= 1", x)
            elif symbol in ("K", "K'"):  # int() fixes it, as its logarithm has no symbolic form
                bits = self.sizes[symbol.replace("K", "bits")] = int(size).bit_length() - 1
                wanted = f"{layout.text} with K = 2**bits and bits 1 to 16"
                self.check(1 <= bits <= 16 and int(size) == 2**bits, name, wanted, x)

    def output(self, layout: Layout) -> Tensor:
        dtype = self.sizes.get(layout.dtype, layout.dtypes[0])
        if layout.dtype == "real":
            dtype = torch.promote_types(dtype, torch.float32)
        elif layout.dtype == "distance" and (self.sizes["refines_all"] or self.sizes["refine"] > 0):
            dtype = torch.float32
        shape = [*self.sizes.get(layout.leading or "", ()), *map(self._size, layout.sizes)]
        return self.first.new_empty(shape, dtype=dtype)

    def _size(self, symbol: str) -> Any:
        if symbol == SCALAR_BYTES:
            self.check(self.sizes["bits"] in (4, 8), "bits", "4 or 8", self.sizes["bits"])
        return _DERIVED[symbol](self.sizes) if symbol in _DERIVED else self.sizes[symbol]
