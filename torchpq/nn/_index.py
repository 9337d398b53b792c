"""The behaviour that all indexes share. A subclass says how to encode and how to scan."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchpq._inputs import (
    Array,
    as_array,
    as_ids,
    as_tensor,
    check_device,
    checked_int,
    chunk_rows,
    chunks,
    dtype_of,
    first_bad_row,
)
from torchpq.nn._gradients import through_vectors
from torchpq.nn._ranking import reranked, without
from torchpq.nn._storage import Storage

Result = TypeVar("Result")


class Index(Storage):
    def __init__(
        self, dim: int, nlist: int, code_bytes: int, metric: str, k: int, refine: int
    ) -> None:
        refine = checked_int("refine", refine, 0)
        super().__init__(nlist, code_bytes, dim if refine else 0)
        self.dim, self.k, self.refine = dim, k, refine
        self._metric = metric  # of the float scores

    # What a subclass defines.

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        """Raises unless the index can take this input."""
        raise NotImplementedError

    def _encode(self, x: Tensor, first_row: int) -> tuple[Tensor, Tensor, Tensor]:
        """The int32 lists, the codes, and the vectors to refine by, of a chunk ``x [N, ...]``."""
        raise NotImplementedError

    def _prepared(self, queries: Tensor) -> Tensor:
        """The queries in the space of the vectors to refine by."""
        raise NotImplementedError

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, rows and ids for prepared queries."""
        raise NotImplementedError

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        """The scores of ``_scan`` with their gradient, if they have one."""
        return scores

    # Searching.

    def forward(
        self,
        queries: Tensor,
        k: int | None = None,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Scores and ids ``[..., k]`` of the best vectors for ``queries [..., dim]``, best first.

        ``allow`` is 1-D and names the only ids that may be returned. ``exclude [..., E]`` names ids
        barred for each query, padded with -1. Slots left over hold id -1 and the worst score.
        """
        stored_ids = self._ids  # the first read of a buffer tells Dynamo whether sizes may vary
        is_tracing = torch.jit.is_tracing()
        if not torch.jit.is_scripting():
            if not isinstance(queries, Tensor):
                queries = as_tensor("queries", queries).to(stored_ids.device)
            if k is not None and not isinstance(k, (int, torch.SymInt)) and not is_tracing:
                k = checked_int("k", k, 0)
        count = self.k if k is None else k
        if not is_tracing:  # a trace would warn about each size that is compared
            self._check_search(queries, count, stored_ids.device)
        prepared, scores, rows, ids = self._candidates(queries, count, allow, exclude)
        # All that can wait comes after the last launch, where a GPU's own work hides it.
        if self.refine > 0:
            scores, rows = reranked(prepared, self._vectors, rows, count, self._metric)
            ids = stored_ids.take(rows)
            scores = through_vectors(scores, rows, queries, self._vectors, self._metric)
        else:
            scores = self._differentiable(scores, rows, queries)
        if not torch.jit.is_scripting():
            if is_tracing or torch.compiler.is_exporting():
                self._note_recording(False)
            elif _is_capturing(queries):
                self._note_recording(True)
        return scores, ids

    def _check_search(self, queries: Tensor, k: int, device: torch.device) -> None:
        self._check_input("queries", list(queries.shape), queries.dtype)
        check_device("queries", queries, device)
        if k < 0:
            raise ValueError(f"k must be at least 0, got {k}")

    def _candidates(
        self, queries: Tensor, k: int, allow: Tensor | None, exclude: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The prepared queries, and the scores, rows and ids that are best by their codes."""
        prepared = self._prepared(queries)
        mask = None if allow is None else self._allowed_rows(allow)
        wanted = k * self.refine if self.refine > 0 else k
        if exclude is None:
            scores, rows, ids = self._scan(prepared, wanted, mask)
        else:
            barred = self._checked_exclude(exclude, queries)
            scores, rows, ids = self._scan(prepared, wanted + barred.size(-1), mask)
            scores, rows = without(scores, rows, ids, barred, wanted, self._metric)
            ids = self._ids.take(rows)
        return prepared, scores, rows, ids

    def _allowed_rows(self, allow: Tensor) -> Tensor:
        ids = as_ids("allow", allow, self._ids.device)
        if ids.dim() != 1:
            raise ValueError(
                f"allow must be 1-D, the same ids for every query, got shape {list(ids.shape)}; "
                "exclude takes ids for each query"
            )
        return self._holds(ids)

    def _checked_exclude(self, exclude: Tensor, queries: Tensor) -> Tensor:
        ids = as_ids("exclude", exclude, self._ids.device)
        fits = 1 <= ids.dim() <= queries.dim()
        if not torch.jit.is_scripting() and fits and torch.jit.is_tracing():
            return _no_wider_than_traced(ids, operator.index(ids.size(-1)))
        if fits:
            for back in range(2, ids.dim() + 1):
                fits = fits and (ids.size(-back) == queries.size(-back) or ids.size(-back) == 1)
        if not fits:
            raise ValueError(
                f"exclude must have shape [..., E] with the leading dimensions of queries "
                f"{list(queries.shape)}, got {list(ids.shape)}"
            )
        return ids

    # Changing.

    @torch.jit.export
    def add(
        self,
        x: Array,
        ids: Array | None = None,
        replace: bool = False,
        progress: bool | None = None,
    ) -> Tensor:
        """Stores ``x [..., dim]``, a tensor or a NumPy array on any device, and returns its ids.

        ``ids`` are distinct and at least 0. One that is present raises, or with ``replace`` gets
        its new vector. Automatic ids start above the largest so far. A failed call changes nothing.
        """
        if not torch.jit.is_scripting():
            return self._change(self._add_array, x, ids, replace, progress)
        assert isinstance(x, Tensor)
        self._check_input("x", list(x.shape), x.dtype)
        new_ids, stale = self._claim(ids, list(x.shape[:-1]), replace)
        device, rows = self._ids.device, x.detach().reshape(-1, x.size(-1))
        step = chunk_rows(rows.size(1), device)
        parts = [
            self._encode(rows[start : start + step].to(device), start)
            for start in range(0, max(1, rows.size(0)), step)
        ]
        self._store(parts, new_ids, stale)
        return new_ids

    def _add_array(self, x: Array, ids: Any, replace: bool, progress: bool | None) -> Tensor:
        x = as_array("x", x)
        self._check_input("x", list(x.shape), dtype_of(x))
        new_ids, stale = self._claim(ids, list(x.shape[:-1]), replace)
        pieces = chunks(x.reshape(-1, x.shape[-1]), self._ids.device, "adding", progress)
        self._store([self._encode(chunk, start) for start, chunk in pieces], new_ids, stale)
        return new_ids

    def _add_codes(
        self, codes: Tensor, ids: Tensor | None = None, lists: Tensor | None = None
    ) -> None:
        """Stores rows that were encoded elsewhere, in an index without refine."""
        device = self._ids.device
        lists = codes.new_zeros(len(codes)) if lists is None else lists
        part = (
            lists.to(device, torch.int32),
            codes.to(device),
            self._vectors[:1].expand(len(codes), 0),
        )
        with self._editing():
            self._store([part], *self._claim(ids, [len(codes)], False))

    def _claim(self, ids: Array | None, shape: list[int], replace: bool) -> tuple[Tensor, Tensor]:
        """Checks or makes the ids of new vectors. Also returns the rows that they replace."""
        count, device = 1, self._ids.device
        for size in shape:
            count *= size
        nothing = self._ids[:0]
        if ids is None:
            if self._largest_id > 9223372036854775807 - count:
                raise ValueError("automatic ids would overflow int64; pass ids")
            automatic = torch.arange(1, count + 1, device=device) + self._largest_id
            return automatic.view(shape), nothing

        given = as_ids("ids", ids, device)
        if list(given.shape) != shape and (given.dim() > 1 or given.numel() != count):
            raise ValueError(f"ids must have shape {shape}, one a vector, got {list(given.shape)}")
        given = given.reshape(shape).clone()
        if count == 0:
            return given, nothing
        ordered = given.flatten().sort().values
        is_repeat = ordered[1:] == ordered[:-1]
        summary: list[int] = torch.stack([ordered[0], is_repeat.sum()]).tolist()
        if summary[0] < 0:
            raise ValueError(f"ids must be below 2**63 and at least 0, got {summary[0]} as int64")
        if summary[1] > 0:
            raise ValueError(
                f"ids must be distinct, but {int(ordered[1:][is_repeat][0])} repeats; keep one "
                "vector for each id"
            )
        stale = self._rows_holding(ordered) if summary[0] <= self._largest_id else nothing
        if stale.numel() > 0 and not replace:
            raise ValueError(
                f"id {int(self._ids[stale].min())} is already in the index; pass replace=True to "
                "update it"
            )
        return given, stale

    def _store(
        self, parts: list[tuple[Tensor, Tensor, Tensor]], ids: Tensor, stale: Tensor
    ) -> None:
        if ids.numel() == 0:
            return
        self._delete(stale)
        rows, flat_ids = self._extend(torch.cat([part[0] for part in parts])), ids.flatten()
        first = 0
        for _, codes, vectors in parts:
            last = first + codes.size(0)
            self._write(rows[first:last], [codes, flat_ids[first:last], vectors])
            first = last
        self._largest_id = max(self._largest_id, int(ids.max()))

    def _to_refine_by(self, x: Tensor, first_row: int) -> Tensor:
        if self.refine == 0:
            return x.new_empty([x.size(0), 0], dtype=torch.float16)
        vectors = x.half()
        bad = first_bad_row(vectors)
        if bad >= 0:
            raise ValueError(
                f"row {first_row + bad} of x overflows float16, in which refine stores vectors; "
                "scale the data below 65504"
            )
        return vectors

    @torch.jit.export
    def remove(self, ids: Array) -> int:
        """Removes the vectors with these ids, ignoring absent ones, and returns how many went."""
        if not torch.jit.is_scripting():
            return self._change(self._remove, ids)
        return self._remove(ids)

    def _remove(self, ids: Array) -> int:
        rows = self._rows_holding(as_ids("ids", ids, self._ids.device).flatten())
        self._delete(rows)
        return rows.numel()

    @torch.jit.export
    def reset(self) -> None:
        """Empties the index and restarts automatic ids at 0. The fit is kept."""
        if not torch.jit.is_scripting():
            self._change(self._clear)
        else:
            self._clear()

    def _change(self, change: Callable[..., Result], *arguments: Any) -> Result:
        """Runs all of a change or none, and never compiled: its sizes depend on the data."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._change)(change, *arguments)
        with self._editing():
            return change(*arguments)

    def _check_empty(self) -> None:
        if self.ntotal > 0:
            raise RuntimeError(
                f"fit would invalidate the {self.ntotal} vectors that this index holds; "
                "call reset() first"
            )

    def _keeps_dtype(self, name: str) -> bool:
        learned = ("center", "centroids", "codebook", "rotation")
        return name in learned or name in self._non_persistent_buffers_set

    def _status(self) -> list[str]:
        return [f"ntotal={self.ntotal}", *super()._status()]


@torch.jit.script_if_tracing
def _no_wider_than_traced(exclude: Tensor, width: int) -> Tensor:
    """A trace fixes how many spare results are searched for, and so would silently run short."""
    if exclude.size(-1) > width:
        raise ValueError(
            f"exclude has {exclude.size(-1)} columns but was traced with {width}; trace with the "
            "most that you need, or script the module"
        )
    return exclude


def _is_capturing(queries: Tensor) -> bool:
    return (
        queries.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    )
