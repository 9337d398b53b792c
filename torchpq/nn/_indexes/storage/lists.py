"""The rows of an index, held in lists that grow and shrink in place.

List ``l`` holds rows ``starts[l]:ends[l]`` and may grow up to ``limits[l]``. One that outgrows its
limit moves to the reserve, which begins at row ``reserve``. Only when that runs out is everything
laid out anew, so adding costs amortised constant time a row. A flat index is one list from row 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._indexes.members import GrowingBuffer
from torchpq.nn._indexes.storage.columns import Columns, gathered, write_rows
from torchpq.nn._indexes.storage.spans import lists_of, packed_starts, span_rows


def _with_room(sizes: Tensor) -> Tensor:
    """A fifth here and an eighteenth in reserve keep the whole within 1.27 times its contents.

    Lists mostly grow together and fill up at once, which the reserve cannot absorb.
    """
    return sizes + sizes // 5 + 4


def share_of(count: int, like: Tensor) -> int:
    """How many of ``count`` rows to move at once. Each takes several integers of scratch."""
    return max(1 << 16 if like.is_cpu else 1 << 18, count // 32 + 1)


def stably_sorted(keys: Tensor) -> tuple[Tensor, Tensor]:
    """On a GPU, PyTorch's sort of a few keys takes several launches."""
    if keys.numel() <= (32 if keys.is_cpu else 2048):
        return torch.ops.torchpq._sort_few(keys)
    return keys.sort(stable=True)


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

    def _add_to_count(self, change: int) -> None:
        extent = self.extent
        self.extent = extent.new_empty([extent.size(0) + change, 0])

    def _set_count(self, count: int) -> None:
        self.extent = self.extent.new_empty([count, 0], device=self.ends.device)

    @torch.jit.export
    def flat(self, column: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A column of a flat index, and a mask over all rows, both cut to the rows in use."""
        count = self.extent.size(0)
        return column[:count], None if mask is None else mask[:count]

    @torch.jit.export
    def lists_at(self, rows: Tensor) -> Tensor:
        """The list that holds each of ``rows``; some list for row -1."""
        if rows.numel() > (128 if rows.is_cpu else 8192):  # then it pays to sort the lists
            return lists_of(rows, self.starts, self.ends)
        return torch.ops.torchpq._lists_of(rows, self.starts, self.ends)

    @torch.jit.export
    def narrowed(self, lists: Tensor) -> Tensor:
        """In the smallest dtype that can name every list."""
        nlist = self.ends.numel()
        return lists.to(
            torch.uint8 if nlist <= 256 else torch.int16 if nlist <= 32768 else torch.int32
        )

    # Growing and shrinking. The bounds are replaced, never written to.

    @torch.jit.export
    def append(self, lists: Tensor, values: dict[str, Tensor]) -> None:
        """Puts each row of ``values`` at the end of its list, in order."""
        order: Tensor | None = None
        count, ends = lists.numel(), self.ends
        if count > 1 and ends.numel() > 1:
            lists, order = stably_sorted(lists)
        rows, ends, overflows = torch.ops.torchpq._place_rows(lists, order, ends, self.limits)
        if bool(overflows):
            self.make_room(ends - self.ends)
            rows, ends, _ = torch.ops.torchpq._place_rows(lists, order, self.ends, self.limits)
        self.put(rows, [values[name] for name in self.keys()], [])
        self.ends = ends
        self._add_to_count(count)

    @torch.jit.export
    def make_room(self, arrivals: Tensor) -> None:
        """For so many more rows in each list."""
        sizes = self.ends - self.starts
        is_full = self.ends + arrivals > self.limits
        room = _with_room(sizes + arrivals)
        claims, moving = room * is_full, sizes * is_full
        totals: list[int] = torch.stack([claims, moving, room]).sum(1).tolist()
        claimed, moved, wanted = totals[0], totals[1], totals[2]
        if claimed == 0:
            return
        if self.reserve + claimed >= self.ids.rows.numel():
            self._lay_out(packed_starts(room), room, wanted, wanted // 18 if len(room) > 1 else 0)
            return
        starts = torch.where(is_full, self.reserve + packed_starts(claims), self.starts)
        self.move(span_rows(self.starts, moving, moved), span_rows(starts, moving, moved))
        self.limits = torch.where(is_full, starts + room, self.limits)
        self.starts, self.ends = starts, starts + sizes
        self.reserve += claimed

    def _lay_out(self, starts: Tensor, room: Tensor, total_room: int, reserve: int) -> None:
        """Copies the lists into new columns, a share of the rows at a time to spare memory."""
        sizes, count = self.ends - self.starts, self.count()
        columns, no_map = self.blanks(total_room + reserve + 1), sizes.new_empty([0])
        before, step = packed_starts(sizes), share_of(count, sizes)
        for first in range(0, count, step):
            total = min(step, count - first)
            done = (first - before).clamp_min(0).minimum(sizes)
            taken = (first + total - before).clamp_min(0).minimum(sizes) - done
            sources = span_rows(self.starts + done, taken, total)
            values = [gathered(column, sources) for column in self.columns().values()]
            targets = span_rows(starts + done, taken, total)
            write_rows(targets, list(columns.values()), values, no_map)
        self.replace(columns)
        self.starts, self.ends = starts, starts + sizes
        self.limits, self.reserve = starts + room, total_room

    @torch.jit.export
    def delete(self, rows: Tensor) -> None:
        """Fills the holes that ascending ``rows`` leave with the last rows of the same lists."""
        if rows.numel() == 0:
            return
        tails, targets, ends = torch.ops.torchpq._vacate_rows(
            rows, self.lists_at(rows), self.starts, self.ends
        )
        self.move(tails, targets)
        self.ends = ends
        self._add_to_count(-rows.numel())

    @torch.jit.export
    def shrink(self) -> None:
        """Closes all gaps. The rows keep their order, so that ties fall the same way."""
        if self.ids.rows.numel() > self.count() + 1:
            self._lay_out(self._starts_when_packed(), self.ends - self.starts, self.count(), 0)
        self.forget_map()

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

    @torch.jit.export
    def used_rows(self) -> Tensor:
        """Ascending."""
        starts, order = self.starts.sort(stable=True)
        return span_rows(starts, self.ends[order] - starts, self.count())

    def _starts_when_packed(self) -> Tensor:
        sizes, order = self.ends - self.starts, self.starts.argsort(stable=True)
        return torch.empty_like(sizes).scatter_(0, order, packed_starts(sizes[order]))

    def packed(self, spare_row: bool) -> dict[str, Any]:
        """A copy with no gaps, in the same order, so that ties fall the same way."""
        if not self.has_spare_row:  # the copy may be about to be saved over their file
            self.make_own()
        rows, starts = self.used_rows(), self._starts_when_packed()
        if spare_row:
            rows = torch.cat([rows, rows.new_full([1], len(self.ids.rows) - 1)])
        lists = {"list_starts": starts, "list_ends": starts + (self.ends - self.starts)}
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
