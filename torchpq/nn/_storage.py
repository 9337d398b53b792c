"""The rows of an index, held in lists that grow and shrink in place.

A row is an entry in each of three columns: ``_codes``, ``_ids`` and ``_vectors`` (no width without
refine). List ``l`` holds rows ``_list_starts[l]:_list_ends[l]`` and may grow up to
``_list_limits[l]``. One that outgrows its limit moves to the reserve, which begins at ``_reserve``.
Only when that runs out is everything laid out anew, so adding costs amortised constant time a row.

Rows outside the lists have id -1. The last row is always such a row, so the row -1 of an empty
search slot can index any column. A flat index is one list that starts at row 0.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from torchpq.nn._format import StateError, StateReader, scalar
from torchpq.nn._lists import is_among, list_sizes, lists_of, may_be_among, packed_starts, span_rows
from torchpq.nn._module import Module

# Kept outside the modules, since export restores their attributes and copies must not inherit them.
_recorded: WeakSet["Storage"] = WeakSet()
_captured: WeakKeyDictionary["Storage", list[Tensor]] = WeakKeyDictionary()
_undo_logs: WeakKeyDictionary["Storage", tuple[list[Any], list[Tensor]]] = WeakKeyDictionary()


def _with_room(sizes: Tensor) -> Tensor:
    """A fifth here and an eighteenth in reserve keep the whole within 1.27 times its contents.

    Lists mostly grow together and fill up at once, which the reserve cannot absorb.
    """
    return sizes + sizes // 5 + 4


def _blank(column: Tensor, rows: int, device: torch.device) -> Tensor:
    shape = [rows] + list(column.shape[1:])  # noqa: RUF005  (TorchScript has no unpacking)
    return torch.full(shape, -1 if column.dim() == 1 else 0, dtype=column.dtype, device=device)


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


class _GrowingBuffer:
    """Reads a buffer past ``nn.Module.__getattr__``, through which ``torch.compile`` would take its
    size for a constant and recompile after every change. It is also the quicker way."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: "Storage | None", owner: type | None = None) -> Any:
        if module is None:
            return self
        # Dynamo in torch 2.11 would rewrite module.__dict__["_buffers"] to module._buffers.
        buffers = super(Storage, module).__getattribute__("__dict__")["_buffers"]
        if self.name not in buffers:
            raise AttributeError(self.name)
        return buffers[self.name]


class Storage(Module):
    if TYPE_CHECKING:
        _codes: Tensor
        _ids: Tensor
        _vectors: Tensor
        _extent: Tensor  # [ntotal, 0]: a size can be a compiled graph's variable, an int cannot
        _list_starts: Tensor
        _list_ends: Tensor
        _list_limits: Tensor
    else:
        _codes, _ids, _vectors, _extent = (_GrowingBuffer() for _ in range(4))
        _list_starts, _list_ends = _GrowingBuffer(), _GrowingBuffer()

    def __init__(self, nlist: int, code_bytes: int, vector_width: int) -> None:
        super().__init__()
        self.ntotal = 0
        self._largest_id = -1
        self._reserve = 0
        self._is_shared = False  # with a script, recording or copy: clone before writing
        buffers = {
            "_codes": torch.zeros(1, code_bytes, dtype=torch.uint8),
            "_ids": torch.full((1,), -1),
            "_vectors": torch.zeros(1, vector_width, dtype=torch.float16),
            "_extent": torch.empty(0, 0, dtype=torch.uint8),
            "_list_starts": torch.zeros(nlist, dtype=torch.int64),
            "_list_ends": torch.zeros(nlist, dtype=torch.int64),
            "_list_limits": torch.zeros(nlist, dtype=torch.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ntotal" and name in self.__dict__ and value != len(self._extent):
            raise AttributeError("ntotal counts the vectors; change it by add, remove or reset")
        super().__setattr__(name, value)

    # Sharing and undoing.

    def __prepare_scriptable__(self) -> "Storage":
        self._is_shared = True
        return self

    def __copy__(self) -> "Storage":
        """Shares the rows until either side changes them."""
        self._is_shared = True
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _buffers=self._buffers.copy())
        return twin

    def _note_recording(self, is_captured: bool) -> None:
        """A trace, an export or a CUDA graph now reads these rows, and must keep seeing them."""
        _recorded.add(self)
        if is_captured:  # a CUDA graph does not keep its inputs alive
            _captured[self] = list(self.buffers())

    # A strict export must run it, not trace it. This is all that torch.compiler's
    # assume_constant_result does, apart from seconds of imports.
    _note_recording._dynamo_marked_constant = True  # type: ignore[attr-defined]

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """A transaction that also undoes writes to the columns. It may be nested."""
        if self in _recorded:
            self._is_shared = True
            _recorded.discard(self)
        outer = _undo_logs.get(self)
        with self._transaction() as undo:
            try:
                _undo_logs[self] = undo, self._columns()
                yield
            finally:
                if outer is None:
                    _undo_logs.pop(self, None)
                else:
                    _undo_logs[self] = outer
            if outer is not None:
                outer[0].extend(undo)

    def _log_rows(self, rows: Tensor) -> None:
        undo, originals = _undo_logs[self]
        for column, original in zip(self._columns(), originals, strict=True):
            if column is original:
                undo.append(partial(column.index_copy_, 0, rows, column.index_select(0, rows)))

    # Columns.

    def _columns(self) -> list[Tensor]:
        return [self._codes, self._ids, self._vectors]

    def _set_columns(self, columns: list[Tensor]) -> None:
        self._codes, self._ids, self._vectors = columns[0], columns[1], columns[2]
        self._is_shared = False

    def _read(self, rows: Tensor) -> list[Tensor]:
        return [column.index_select(0, rows) for column in self._columns()]

    def _write(self, rows: Tensor, values: list[Tensor]) -> None:
        """The only place where rows change in place."""
        # Columns made in inference mode take no write outside it.
        if self._is_shared or (self._ids.is_inference() and not rows.is_inference()):
            self._set_columns([column.clone() for column in self._columns()])
        if not torch.jit.is_scripting():
            self._log_rows(rows)
        for place, column in enumerate(self._columns()):
            column.index_copy_(0, rows, values[place])

    def _move(self, sources: Tensor, targets: Tensor, vacated: Tensor) -> None:
        self._write(targets, self._read(sources))
        self._write(vacated, [_blank(c, vacated.numel(), c.device) for c in self._columns()])

    def _filled(self, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The codes of a flat index, and a mask over all rows cut to match."""
        count = self._extent.size(0)
        return self._codes[:count], None if mask is None else mask[:count]

    def _set_ntotal(self, count: int) -> None:
        self._extent = self._extent.new_empty([count, 0])
        self.ntotal = count

    # Finding.

    def _holds(self, ids: Tensor) -> Tensor:
        """For each row, whether its id is among the 1-D ``ids``."""
        # Tables are several times faster than a search, but have sizes that a compiler dislikes.
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._largest_id < 8 * self.ntotal:
            absent = self._largest_id + 1
            table = torch.zeros(absent + 2, dtype=torch.bool, device=ids.device)
            table.index_fill_(0, ids.clamp_max(absent).masked_fill(ids < 0, absent), 1)
            return table.take(self._ids)
        if is_eager and ids.is_cpu:  # on a GPU, nonzero would wait
            is_held = may_be_among(self._ids, ids)
            rows = is_held.nonzero().flatten()
            likely = self._ids.take(rows)
            return is_held.index_copy_(0, rows, is_among(likely, ids) & (likely >= 0))
        return is_among(self._ids, ids) & (self._ids >= 0)

    def _rows_holding(self, ids: Tensor) -> Tensor:
        return self._holds(ids).nonzero().flatten()

    def _rows_of(self, ids: Tensor) -> Tensor:
        """The row of each of ``ids``, or -1."""
        rows = self._rows_holding(ids.flatten())
        rows = torch.cat([rows, rows.new_full([1], -1)])
        held, order = self._ids[rows].sort()
        places = torch.searchsorted(held, ids.contiguous()).clamp_max(held.numel() - 1)
        return rows[order[places]].masked_fill(held[places] != ids, -1)

    # Growing and shrinking. The bounds are replaced, never written to.

    def _extend(self, lists: Tensor) -> Tensor:
        """Lengthens a list for each entry of ``lists``, and returns the rows to be written."""
        sorted_lists, order = lists.sort(stable=True)
        arrivals = list_sizes(sorted_lists, self._list_ends.numel())
        self._make_room(arrivals)
        rows = span_rows(self._list_ends, arrivals, lists.numel())
        self._list_ends = self._list_ends + arrivals
        self._set_ntotal(self.ntotal + lists.numel())
        return torch.empty_like(rows).scatter_(0, order, rows)

    def _make_room(self, arrivals: Tensor) -> None:
        sizes = self._list_ends - self._list_starts
        is_full = self._list_ends + arrivals > self._list_limits
        room = _with_room(sizes + arrivals)
        claims, moving = room * is_full, sizes * is_full
        totals: list[int] = torch.stack([claims, moving, room]).sum(1).tolist()
        claimed, moved, wanted = totals[0], totals[1], totals[2]
        if claimed == 0:
            return
        if self._reserve + claimed >= self._ids.numel():
            self._lay_out(room, wanted)
            return
        starts = torch.where(is_full, self._reserve + packed_starts(claims), self._list_starts)
        sources = span_rows(self._list_starts, moving, moved)
        self._move(sources, span_rows(starts, moving, moved), sources)
        self._list_limits = torch.where(is_full, starts + room, self._list_limits)
        self._list_starts, self._list_ends = starts, starts + sizes
        self._reserve += claimed

    def _lay_out(self, room: Tensor, total_room: int) -> None:
        """Copies every list into new columns, in order and with ``room`` rows each."""
        sizes, starts = self._list_ends - self._list_starts, packed_starts(room)
        reserve = total_room // 18 if room.numel() > 1 else 0
        sources = room.new_full([total_room + reserve + 1], -1).index_copy_(
            0,
            span_rows(starts, sizes, self.ntotal),
            span_rows(self._list_starts, sizes, self.ntotal),
        )
        self._set_columns([_gathered(column, sources) for column in self._columns()])
        self._list_starts, self._list_ends = starts, starts + sizes
        self._list_limits, self._reserve = starts + room, total_room

    def _delete(self, rows: Tensor) -> None:
        """Fills the holes that distinct ``rows`` leave with the last rows of the same lists."""
        if rows.numel() == 0:
            return
        lists, order = lists_of(rows, self._list_starts, self._list_ends).sort(stable=True)
        departures = list_sizes(lists, self._list_ends.numel())
        ends = self._list_ends - departures
        tails, rows = span_rows(ends, departures, rows.numel()), rows[order]
        self._move(tails[~is_among(tails, rows)], rows[rows < ends[lists]], tails)
        self._list_ends = ends
        self._set_ntotal(self.ntotal - rows.numel())

    def _clear(self) -> None:
        self._set_columns([_blank(column, 1, column.device) for column in self._columns()])
        self._list_starts = torch.zeros_like(self._list_starts)
        self._list_ends = torch.zeros_like(self._list_ends)
        self._list_limits = torch.zeros_like(self._list_limits)
        self._set_ntotal(0)
        self._largest_id, self._reserve = -1, 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self._ids.is_meta
        super()._apply(fn, recurse)
        if was_meta:  # to_empty leaves garbage in the bounds
            self._clear()
        return self

    # The state dict holds the rows with no gaps, in the same order, so that ties fall the same way.

    def _contents(self) -> dict[str, Tensor]:
        sizes = self._list_ends - self._list_starts
        order = self._list_starts.argsort(stable=True)
        codes, ids, vectors = self._read(
            span_rows(self._list_starts[order], sizes[order], self.ntotal)
        )
        contents = {"codes": codes, "ids": ids, "largest_id": scalar(self._largest_id)}
        if vectors.size(1) > 0:
            contents["vectors"] = vectors
        if hasattr(self, "nlist"):
            starts = torch.empty_like(sizes).scatter_(0, order, packed_starts(sizes[order]))
            contents |= {"list_starts": starts, "list_ends": starts + sizes}
        return contents

    def _read_contents(self, state: StateReader, device: torch.device) -> dict[str, Any]:
        ids = state.tensor("ids", torch.int64, [None])
        count, largest = len(ids), state.integer("largest_id", -1)
        columns = {"_ids": ids}
        columns["_codes"] = state.tensor("codes", torch.uint8, [count, self._codes.size(1)])
        columns["_vectors"] = ids.new_empty(count, 0)
        if (width := self._vectors.size(1)) > 0:
            columns["_vectors"] = state.tensor("vectors", torch.float16, [count, width])
        starts, ends = torch.tensor([0], device="cpu"), torch.tensor([count], device="cpu")
        if hasattr(self, "nlist"):
            starts = state.tensor("list_starts", torch.int64, self._list_starts.shape)
            ends = state.tensor("list_ends", torch.int64, self._list_ends.shape)
            _check_lists(starts.cpu(), ends.cpu(), count)

        attributes: dict[str, Any] = {"_extent": self._extent.new_empty(count, 0, device=device)}
        for name, values in columns.items():
            attributes[name] = _blank(getattr(self, name), count + 1, device)
            attributes[name][:count] = values
        _check_ids(attributes["_ids"][:count], largest)
        for name, bounds in (
            ("_list_starts", starts),
            ("_list_ends", ends),
            ("_list_limits", ends),
        ):
            attributes[name] = bounds.to(device, copy=True)
        counters = {"ntotal": count, "_largest_id": largest, "_reserve": count, "_is_shared": False}
        return attributes | counters


def _check_lists(starts: Tensor, ends: Tensor, count: int) -> None:
    if bool(((starts < 0) | (ends < starts) | (ends > count)).any()):
        raise StateError(f"list_starts and list_ends must be ordered pairs within 0 to {count}")
    used = ends > starts
    edges = torch.cat([starts[used].sort().values, starts.new_tensor([count])])
    if not torch.equal(edges, torch.cat([ends.new_zeros(1), ends[used].sort().values])):
        raise StateError(f"list_starts and list_ends must cover each of the {count} rows once")


def _check_ids(ids: Tensor, largest: int) -> None:
    ids = ids.sort().values
    if bool(((ids < 0) | (ids > largest)).any() | (ids[1:] == ids[:-1]).any()):
        raise StateError(f"ids must be distinct, and from 0 to largest_id, which is {largest}")
