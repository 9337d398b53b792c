"""The rows of an index, held in lists that grow and shrink in place.

List ``l`` holds rows ``starts[l]:ends[l]`` and may grow up to ``limits[l]``. One that outgrows its
limit moves to the reserve, which begins at row ``reserve``. Only when that runs out is everything
laid out anew, so adding costs amortised constant time a row. A flat index is one list from row 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._indexes.ids import is_among
from torchpq.nn._indexes.members import GrowingBuffer
from torchpq.nn._indexes.storage.columns import Columns
from torchpq.nn._indexes.storage.spans import list_sizes, lists_of, packed_starts, span_rows


def _with_room(sizes: Tensor) -> Tensor:
    """A fifth here and an eighteenth in reserve keep the whole within 1.27 times its contents.

    Lists mostly grow together and fill up at once, which the reserve cannot absorb.
    """
    return sizes + sizes // 5 + 4


class Storage(Columns):
    # [count, 0], as a size can be a compiled graph's variable and an int cannot. It is float32, so
    # that a script can tell when it has been cast.
    extent = GrowingBuffer()
    starts, ends, limits = GrowingBuffer(), GrowingBuffer(), GrowingBuffer()

    def __init__(self, lists: int) -> None:
        super().__init__()
        self.largest_id, self.reserve = -1, 0
        self.register_buffer("extent", torch.empty(0, 0, dtype=torch.float32), persistent=False)
        for name in ("starts", "ends", "limits"):
            self.register_buffer(name, torch.zeros(lists, dtype=torch.int64), persistent=False)

    @torch.jit.export
    def count(self) -> int:
        return self.extent.size(0)

    def _set_count(self, count: int) -> None:
        self.extent = self.extent.new_empty([count, 0], device=self.ends.device)

    @torch.jit.export
    def flat(self, column: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A column of a flat index, and a mask over all rows, both cut to the rows in use."""
        count = self.extent.size(0)
        return column[:count], None if mask is None else mask[:count]

    # Growing and shrinking. The bounds are replaced, never written to.

    @torch.jit.export
    def extend(self, lists: Tensor) -> Tensor:
        """Lengthens a list for each entry of ``lists``, and returns the rows to be written."""
        sorted_lists, order = lists.sort(stable=True)
        arrivals = list_sizes(sorted_lists, self.ends.numel())
        self._make_room(arrivals)
        rows = span_rows(self.ends, arrivals, lists.numel())
        self.ends = self.ends + arrivals
        self._set_count(self.count() + lists.numel())
        return torch.empty_like(rows).scatter_(0, order, rows)

    def _make_room(self, arrivals: Tensor) -> None:
        sizes = self.ends - self.starts
        is_full = self.ends + arrivals > self.limits
        room = _with_room(sizes + arrivals)
        claims, moving = room * is_full, sizes * is_full
        totals: list[int] = torch.stack([claims, moving, room]).sum(1).tolist()
        claimed, moved, wanted = totals[0], totals[1], totals[2]
        if claimed == 0:
            return
        if self.reserve + claimed >= self.ids.rows.numel():
            self._lay_out(room, wanted)
            return
        starts = torch.where(is_full, self.reserve + packed_starts(claims), self.starts)
        sources = span_rows(self.starts, moving, moved)
        self.move(sources, span_rows(starts, moving, moved), sources)
        self.limits = torch.where(is_full, starts + room, self.limits)
        self.starts, self.ends = starts, starts + sizes
        self.reserve += claimed

    def _lay_out(self, room: Tensor, total_room: int) -> None:
        """Copies every list into new columns, in order and with ``room`` rows each."""
        sizes, starts = self.ends - self.starts, packed_starts(room)
        reserve = total_room // 18 if room.numel() > 1 else 0
        sources = room.new_full([total_room + reserve + 1], -1).index_copy_(
            0,
            span_rows(starts, sizes, self.count()),
            span_rows(self.starts, sizes, self.count()),
        )
        self.rearrange(sources)
        self.starts, self.ends = starts, starts + sizes
        self.limits, self.reserve = starts + room, total_room

    @torch.jit.export
    def delete(self, rows: Tensor) -> None:
        """Fills the holes that distinct ``rows`` leave with the last rows of the same lists."""
        if rows.numel() == 0:
            return
        lists, order = lists_of(rows, self.starts, self.ends).sort(stable=True)
        departures = list_sizes(lists, self.ends.numel())
        ends = self.ends - departures
        tails, rows = span_rows(ends, departures, rows.numel()), rows[order]
        self.move(tails[~is_among(tails, rows)], rows[rows < ends[lists]], tails)
        self.ends = ends
        self._set_count(self.count() - rows.numel())

    @torch.jit.export
    def reset(self) -> None:
        self.replace(self.blanks(1))
        self.starts, self.ends = torch.zeros_like(self.ends), torch.zeros_like(self.ends)
        self.limits = torch.zeros_like(self.ends)
        self._set_count(0)
        self.largest_id, self.reserve = -1, 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.ends.is_meta
        super()._apply(fn, recurse)
        if was_meta:  # to_empty leaves garbage in the bounds
            self.reset()
        return self

    # Saving and loading.

    def packed(self, spare_row: bool) -> dict[str, Any]:
        """A copy with no gaps, in the same order, so that ties fall the same way."""
        if (
            not self.has_spare_row
        ):  # the copy may be about to be saved over the file that they are in
            self.make_own()
        sizes, order = self.ends - self.starts, self.starts.argsort(stable=True)
        rows = span_rows(self.starts[order], sizes[order], self.count())
        if spare_row:
            rows = torch.cat([rows, rows.new_full([1], len(self.ids.rows) - 1)])
        starts = torch.empty_like(sizes).scatter_(0, order, packed_starts(sizes[order]))
        lists = {"list_starts": starts, "list_ends": starts + sizes}
        return self.read(rows) | lists | {"largest_id": self.largest_id, "count": self.count()}

    def adopt(self, packed: dict[str, Any]) -> None:
        """Takes over what :meth:`packed` returned, with no copy."""
        self.replace(packed)
        self.starts, self.ends = packed["list_starts"], packed["list_ends"]
        self.limits = self.ends.detach()
        self._set_count(packed["count"])
        self.largest_id, self.reserve = packed["largest_id"], len(packed["ids"])
        self.has_spare_row = len(packed["ids"]) > packed["count"]
        self.is_shared = packed.get("is_shared", False) or not self.has_spare_row
