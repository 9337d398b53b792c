"""Named tensors with an entry for each row, which may be shared until the first write.

A row that is not in use has id -1 and zeros. The last row is such a spare one, so that row -1 of an
empty search slot has id -1. Only columns taken over from a file lack it, until they are written to.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from torchpq.nn._indexes.members import GrowingBuffer, attach
from torchpq.nn._state.changes import will_write
from torchpq.nn._state.module import uncast

# Kept outside the modules, since export restores their attributes and copies must not inherit them.
_recorded: WeakSet["Columns"] = WeakSet()
_captured: WeakKeyDictionary["Columns", list[Tensor]] = WeakKeyDictionary()


def blank(name: str, like: Tensor, rows: int) -> Tensor:
    shape = [rows] + list(like.shape[1:])  # noqa: RUF005  (TorchScript has no unpacking)
    return like.new_full(shape, -1 if name == "ids" else 0)


def _gathered(column: Tensor, rows: Tensor) -> Tensor:
    """``column[rows]``, for very many rows. Given one index, CUDA spends a thread block on each
    row, however short; given two it spends a thread on each element, so those are made wide."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript must see this test alone)
        if column.dim() == 2:
            width = math.gcd(8, column.stride(0) * column.itemsize)
            words = column.view(getattr(torch, f"int{8 * width}"))
            places = torch.arange(words.size(1), device=rows.device)
            return words[rows[:, None], places].view(column.dtype)
    return column[rows]


class Column(nn.Module):
    """A module each, as TorchScript can loop over those but cannot set a buffer by name."""

    rows = GrowingBuffer()

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows, persistent=False)


class Columns(nn.ModuleDict):
    """What a scripted index calls on it must be exported."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self) -> None:
        super().__init__()
        self.is_shared = False  # with a script, a recording or a file
        self.has_spare_row = True
        self.declare("ids", torch.int64)

    def declare(self, name: str, dtype: torch.dtype, *shape: int) -> None:
        attach(self, name, Column(blank(name, torch.empty(0, *shape, dtype=dtype), 1)))

    @torch.jit.export
    def columns(self) -> dict[str, Tensor]:
        return {name: column.rows for name, column in self.items()}  # type: ignore[misc]

    @torch.jit.export
    def ids_of(self, rows: Tensor) -> Tensor:
        ids = self.ids.rows.take(rows)
        return ids if self.has_spare_row else ids.masked_fill(rows < 0, -1)

    def read(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: column.index_select(0, rows) for name, column in self.columns().items()}

    def replace(self, columns: dict[str, Tensor]) -> None:
        for name, column in self.items():
            column.rows = columns[name]
        self.is_shared, self.has_spare_row = False, True

    def make_own(self) -> None:
        """Copies the columns, and adds the spare row."""
        spare, columns = int(not self.has_spare_row), self.columns()
        self.replace({name: torch.cat([x, blank(name, x, spare)]) for name, x in columns.items()})

    @torch.jit.export
    def write(self, rows: Tensor, values: dict[str, Tensor]) -> None:
        """The only place where rows change in place."""
        # Columns made in inference mode take no write outside it.
        if self.is_shared or (self.ids.rows.is_inference() and not rows.is_inference()):
            self.make_own()
        for name, column in self.columns().items():
            if name not in values:
                continue
            if not torch.jit.is_scripting():
                will_write(column, rows)
            column.index_copy_(0, rows, values[name].to(column.dtype))

    def blanks(self, count: int) -> dict[str, Tensor]:
        return {name: blank(name, column, count) for name, column in self.columns().items()}

    def move(self, sources: Tensor, targets: Tensor, vacated: Tensor) -> None:
        self.write(targets, self.read(sources))
        self.write(vacated, self.blanks(vacated.numel()))

    def rearrange(self, sources: Tensor) -> None:
        """New columns of the rows ``sources``, where -1 gives a blank one."""
        if not self.has_spare_row:
            self.make_own()
        self.replace({name: _gathered(x, sources) for name, x in self.columns().items()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda tensor: uncast(fn, tensor), recurse)

    def __prepare_scriptable__(self) -> "Columns":
        self.is_shared = True
        return self

    def note_recording(self, is_captured: bool) -> None:
        """A trace, an export or a CUDA graph now reads these rows, and must keep seeing them."""
        _recorded.add(self)
        if is_captured:  # a CUDA graph does not keep its inputs alive
            _captured[self] = list(self.buffers())

    # A strict export must run it, not trace it. This is all that torch.compiler's
    # assume_constant_result does, apart from seconds of imports.
    note_recording._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def note_sharing(self) -> None:
        """Before a change: finds out whether a recording or another process reads the rows."""
        ids = self.ids.rows
        self.is_shared |= self in _recorded or (ids.is_cpu and ids.is_shared())
        _recorded.discard(self)
