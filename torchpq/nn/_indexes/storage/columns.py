"""Named tensors with an entry for each row, which may be shared until the first write.

A row that is not in use has id -1 and zeros. The last row is such a spare one, so that row -1 of an
empty search slot has id -1. Only columns taken over from a file lack it, until they are written to.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from torchpq.nn._indexes.members import GrowingBuffer, attach
from torchpq.nn._indexes.storage.id_map import found_by_sorting, map_of, stamp_of, usable_slots
from torchpq.nn._recording import is_capturing, is_exporting
from torchpq.nn._state.changes import steps_back_for, will_write
from torchpq.nn._state.module import uncast

# Kept outside the modules, since export restores their attributes and copies must not inherit them.
_recorded: WeakSet["Columns"] = WeakSet()
_captured: WeakKeyDictionary["Columns", list[Tensor]] = WeakKeyDictionary()


def blank(name: str, like: Tensor, rows: int) -> Tensor:
    shape = [rows] + list(like.shape[1:])  # noqa: RUF005  (TorchScript has no unpacking)
    return like.new_full(shape, -1 if name == "ids" else 0)


def gathered(column: Tensor, rows: Tensor) -> Tensor:
    """``column[rows]``, for very many rows. Given one index, CUDA spends a thread block on each
    row, however short; given two it spends a thread on each element, so those are made wide."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript must see this test alone)
        if column.dim() == 2:
            width = math.gcd(8, column.stride(0) * column.itemsize)
            words = column.view(getattr(torch, f"int{8 * width}"))
            places = torch.arange(words.size(1), device=rows.device)
            return words[rows[:, None], places].view(column.dtype)
    return column[rows]


def write_rows(rows: Tensor, columns: list[Tensor], values: list[Tensor], id_map: Tensor) -> None:
    """The first column is the ids. In a script, the op leaves ``values`` empty."""
    torch.ops.torchpq._write_rows(rows, columns[0], columns[1:], values, id_map)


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
        self.row_bytes = 0
        self.declare("ids", torch.int64)
        self.forget_map()

    def __setattr__(self, name: str, value: Any) -> None:
        """``nn.Module``'s would take a good part of the time to add a row."""
        if name in self.__dict__:
            self.__dict__[name] = value
        elif name in self._buffers:
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)

    def declare(self, name: str, dtype: torch.dtype, *shape: int) -> None:
        spare_row = blank(name, torch.empty(0, *shape, dtype=dtype), 1)
        attach(self, name, Column(spare_row))
        self.row_bytes += spare_row.nbytes

    @torch.jit.export
    def columns(self) -> dict[str, Tensor]:
        return {name: column.rows for name, column in self.items()}  # type: ignore[misc]

    @torch.jit.export
    def ids_of(self, rows: Tensor) -> Tensor:
        ids = self.ids.rows.take(rows)
        return ids if self.has_spare_row else ids.masked_fill(rows < 0, -1)

    def read(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: column.index_select(0, rows) for name, column in self.columns().items()}

    # Finding ids. The map is no buffer, as tools that pair buffers need them alike in every copy.

    def forget_map(self) -> None:
        self.id_map = self.ids.rows.new_empty([0])
        self.map_room, self.map_stamp = 0, 0  # entries that it can still take; of the ids

    def has_map(self) -> bool:
        if self.id_map.numel() == 0:
            return False
        held = self.ids.rows
        return self.map_stamp == stamp_of(held) and self.id_map.device == held.device

    @torch.jit.export
    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each id or -1, and two counts: of ids that are -1, and of absent others."""
        if not torch.jit.is_scripting():
            if torch.jit.is_tracing() or is_exporting() or is_capturing(ids):
                self.note_recording(is_capturing(ids))
                return found_by_sorting(ids, self.ids.rows)
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(self.find)(ids)
        held = self.ids.rows
        if not self.has_map():
            id_map = map_of(held)
            self.id_map, self.map_room = id_map, usable_slots(id_map) - self.count()
            self.map_stamp = stamp_of(held)
        return torch.ops.torchpq._find_ids(ids, held, self.id_map)

    def count(self) -> int:
        """The rows in use."""
        raise NotImplementedError

    # Changing.

    def replace(self, columns: dict[str, Tensor]) -> None:
        for name, column in self.items():
            column.rows = columns[name]
        self.is_shared, self.has_spare_row = False, True
        self.forget_map()

    def make_own(self) -> None:
        """Copies the columns, and adds the spare row."""
        spare, columns = int(not self.has_spare_row), self.columns()
        self.replace({name: torch.cat([x, blank(name, x, spare)]) for name, x in columns.items()})

    @torch.jit.export
    def write(self, rows: Tensor, values: dict[str, Tensor]) -> None:
        """Changes some columns other than the ids."""
        # Outside inference mode, PyTorch's ops refuse to write to what was made in it.
        if self.is_shared or (self.ids.rows.is_inference() and not rows.is_inference()):
            self.make_own()
        for name, column in self.columns().items():
            if name not in values:
                continue
            if not torch.jit.is_scripting():
                will_write(column, rows)
            column.index_copy_(0, rows, values[name].to(column.dtype))

    def put(self, rows: Tensor, values: list[Tensor], old_values: list[Tensor]) -> None:
        """Changes whole rows. Each list has an entry for every column, or none for blank rows."""
        if self.is_shared:
            self.make_own()
        if self.id_map.numel() > 0:
            self.map_room -= rows.numel() if len(values) > 0 else 0
            if self.map_room < 0 or not self.has_map():
                self.forget_map()
        if torch.jit.is_scripting() and self.id_map.device != rows.device:
            self.forget_map()  # moving a script moves only its buffers
        columns: list[Tensor] = [column.rows for column in self.values()]  # type: ignore[misc]
        if not torch.jit.is_scripting():
            steps = steps_back_for(columns[0])
            if steps is not None:
                steps.append(partial(write_rows, rows, columns, old_values, self.id_map))
        write_rows(rows, columns, values, self.id_map)

    def blanks(self, count: int) -> dict[str, Tensor]:
        return {name: blank(name, column, count) for name, column in self.columns().items()}

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """All ``sources`` end up blank, also one that is its own target."""
        values = list(self.read(sources).values())
        self.put(targets, values, list(self.read(targets).values()))
        self.put(sources, [], values)

    # Sharing.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(lambda tensor: uncast(fn, tensor), recurse)
        self.forget_map()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"id_map": self.id_map.new_empty([0])}

    def __prepare_scriptable__(self) -> "Columns":
        self.is_shared = True
        self.forget_map()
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
        if self in _recorded or (ids.is_cpu and ids.untyped_storage().is_shared()):
            self.is_shared = True
            _recorded.discard(self)
