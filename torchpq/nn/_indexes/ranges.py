"""Range search, from ops that find the best k rows and ops that count.

A search with a small k settles most queries. The others are counted, and only when the whole result
is known to fit are they searched again, in groups of similar counts. A count only chooses k: the
scores of a search decide, and a query whose last slot still passes is searched once more.
"""

import torch
from torch import Tensor

from torchpq._arguments import Array, as_tensor, check_fits, checked_int
from torchpq.nn._indexes.filters import Scope, for_each_query
from torchpq.nn._indexes.index import Index
from torchpq.nn._indexes.storage.spans import span_rows

# Some queries, how many rows each has found, and all their scores and rows in turn.
Piece = tuple[Tensor, Tensor, Tensor, Tensor]


def _taken(values: Tensor, some: Tensor) -> Tensor:
    return values if values.dim() == 1 else values.index_select(0, some)


def _scope_of_some(scope: Scope, some: Tensor, refines: bool) -> Scope:
    """For the queries ``some`` of a flat batch."""
    values, exclude = [_taken(x, some) for x in scope.values], scope.exclude
    exclude = None if exclude is None else _taken(exclude, some)
    return Scope(
        scope.mask, scope.columns, values, scope.tests, exclude, scope.nprobe, False, refines
    )


def _flat(values: Tensor) -> Tensor:
    return values if values.dim() == 1 else values.flatten(0, -2)


def _for_flat_batch(scope: Scope) -> Scope:
    values, exclude = [_flat(x) for x in scope.values], scope.exclude
    exclude = None if exclude is None else _flat(exclude)
    return Scope(
        scope.mask, scope.columns, values, scope.tests, exclude, scope.nprobe, False, False
    )


def _check_room(found: int, device: torch.device) -> None:
    size = 28 * found  # at the peak: a score and a row, both twice, or a score, a row and two ids
    if size < 1 << 28:
        return
    if not torch.jit.is_scripting():
        purpose = f"A range search that finds {found} rows or more"
        check_fits(purpose, size, device, "; pass limit, or a stricter threshold")
    else:  # a script cannot ask how much memory there is, but its errors quote their line
        trial = torch.empty(size, dtype=torch.uint8, device=device)  # too many results: pass limit
        assert trial.numel() == size  # or else it would be optimised away


def _joined(pieces: list[Piece], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets, scores and rows, from pieces that hold each of ``count`` queries once."""
    offsets = pieces[0][0].new_zeros([count + 1])
    for some, sizes, _, _ in pieces:
        offsets[1:].index_copy_(0, some, sizes)
    offsets = offsets.cumsum(0)
    if len(pieces) == 1:
        return offsets, pieces[0][2], pieces[0][3]
    total = int(offsets[-1])
    all_scores, all_rows = pieces[0][2].new_empty([total]), offsets.new_empty([total])
    while len(pieces) > 0:
        some, sizes, scores, rows = pieces.pop()
        places = span_rows(offsets[some], sizes, rows.numel())
        all_scores.index_copy_(0, places, scores)
        all_rows.index_copy_(0, places, rows)
    return offsets, all_scores, all_rows


class RangeSearch(Index):
    _refines: bool
    refine: int

    # What a subclass defines.

    def _checked_queries(self, queries: Tensor, k: int) -> Tensor:
        raise NotImplementedError

    def _ascends(self) -> bool:
        """Whether a lower score is better."""
        raise NotImplementedError

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, rows and ids of the best ``k``."""
        raise NotImplementedError

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        """How many rows score each query's threshold or better, up to rounding."""
        raise NotImplementedError

    def _is_tracked(self, queries: Tensor) -> bool:
        raise NotImplementedError

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        raise NotImplementedError

    # The search.

    @torch.jit.export
    def range_search(
        self,
        queries: Tensor,
        threshold: Tensor | float | int,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
        where: dict[str, Array] | None = None,
        nprobe: int | None = None,
        limit: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """``(offsets, scores, ids)`` of every probed vector that scores ``threshold`` or better.

        Query ``i`` of the flattened batch owns ``offsets[i]:offsets[i + 1]``, best first. It probes
        just ``nprobe`` lists, under a filter too, and waits for a GPU.

        Args:
            threshold: One for all queries or one for each, on the scale of the scores: so a squared
                distance for ``"l2"``. With ``refine`` it tests the refined scores.
            allow, exclude, where, nprobe: As in a search.
            limit: Keeps each query's best so many.
        """
        if not torch.jit.is_scripting():
            if torch.compiler.is_dynamo_compiling():  # its sizes depend on the data
                eager = torch.compiler.disable(self.range_search)
                return eager(queries, threshold, allow, exclude, where, nprobe, limit)
            queries, threshold = self._own_tensor(queries), as_tensor("threshold", threshold)
        queries = self._checked_queries(queries, 0)
        scope = self._scope(queries, allow, exclude, where, nprobe)
        offsets, scores, rows = self._in_range(queries, threshold, scope, limit)
        if self._is_tracked(queries):
            asked = queries.reshape(-1, queries.size(-1))
            asked = asked.repeat_interleave(offsets.diff(), 0, output_size=rows.numel())
            scores = self._differentiable(scores[:, None], rows[:, None], asked).flatten()
        return offsets, scores, self._storage.ids_of(rows)

    def _in_range(
        self, queries: Tensor, threshold: Tensor | float | int, scope: Scope, limit: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Offsets, scores and rows."""
        most = self._storage.count()
        if limit is not None:
            if not torch.jit.is_scripting():
                limit = checked_int("limit", limit, 0)
            if limit < 0:
                raise ValueError(f"limit must be at least 0, got {limit}")
            most = min(most, limit)
        thresholds = _thresholds(threshold, queries)
        queries, scope = queries.detach().reshape(-1, queries.size(-1)), _for_flat_batch(scope)
        pieces: list[Piece] = []
        some, counts = self._survey(queries, thresholds, scope, most, pieces)
        while some.numel() > 0:
            counts, order = counts.sort()
            some, wanted = some[order], torch.jit.annotate(list[int], counts.tolist())
            unsettled, guesses, first = [some[:0]], [some[:0]], 0
            while first < len(wanted):
                last = _end_of_group(wanted, first)
                k = min(wanted[last - 1] + 8, most)
                rest = self._settle(queries, thresholds, scope, some[first:last], k, most, pieces)
                unsettled.append(rest)
                guesses.append(torch.full_like(rest, 2 * k))
                first = last
            some, counts = torch.cat(unsettled), torch.cat(guesses)
        return _joined(pieces, queries.size(0))

    def _survey(
        self, queries: Tensor, thresholds: Tensor, scope: Scope, most: int, pieces: list[Piece]
    ) -> tuple[Tensor, Tensor]:
        """Settles the queries that find few rows, and returns the others and their counts.

        The chunks grow, so that a result that cannot fit is refused after little work.
        """
        every = torch.arange(queries.size(0), device=queries.device)
        pairs = 1 << 26 if queries.is_cpu else 1 << 32
        step, first, found = max(64, pairs // max(1, most)), 0, 0
        if every.numel() > 16 * step:
            _check_room(self._foretold(queries, thresholds, scope, most), queries.device)
        unsettled, counts = [every[:0]], [every[:0]]
        while first == 0 or first < every.numel():
            step = min(step, 1 << 16)
            chunk = every[first : first + step]
            some = self._settle(queries, thresholds, scope, chunk, min(most, 32), most, pieces)
            found += pieces[-1][3].numel()
            if some.numel() > 0:
                own = _scope_of_some(scope, some, self._refines)
                counted = self._count(queries[some], thresholds[some], own).clamp(32, most)
                unsettled.append(some)
                counts.append(counted)
                found += int(counted.sum())
            _check_room(found, queries.device)
            first, step = first + step, 2 * step
        return torch.cat(unsettled), torch.cat(counts)

    def _foretold(self, queries: Tensor, thresholds: Tensor, scope: Scope, most: int) -> int:
        """A low estimate of the whole result, from 64 queries that the golden ratio spreads out.

        At most a quarter of all queries find over four times the mean. For this to be too high,
        three quarters of the sample would have to.
        """
        places = torch.arange(64, dtype=torch.float64, device=queries.device) * 0.6180339887498949
        some = (places.frac() * queries.size(0)).long()
        own = _scope_of_some(scope, some, self._refines)
        quartile = int(self._count(queries[some], thresholds[some], own).kthvalue(16).values)
        return min(quartile, most) * queries.size(0) // 4

    def _settle(
        self,
        queries: Tensor,
        thresholds: Tensor,
        scope: Scope,
        some: Tensor,
        k: int,
        most: int,
        pieces: list[Piece],
    ) -> Tensor:
        """Adds a piece for those of ``some`` that need under ``k`` slots, and returns the rest."""
        own = _scope_of_some(scope, some, self._refines)
        scores, rows, _ = self._scan(queries[some], k, own, self.refine)
        bounds = thresholds[some].unsqueeze(1)
        passes = (scores <= bounds if self._ascends() else scores >= bounds) & (rows >= 0)
        sizes = passes.sum(1)
        is_cut = sizes == (k if k < most else -1)
        kept = (passes & ~is_cut.unsqueeze(1)).flatten().nonzero().flatten()
        settled = (~is_cut).nonzero().flatten()
        pieces.append((some[settled], sizes[settled], scores.take(kept), rows.take(kept)))
        return some[:0] if settled.numel() == some.numel() else some[is_cut]


def _thresholds(threshold: Tensor | float | int, queries: Tensor) -> Tensor:
    """Float32, and one for each query of the flattened batch."""
    if not isinstance(threshold, Tensor):
        given = torch.tensor(float(threshold), dtype=torch.float64)
    else:
        given = threshold.detach()
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError("threshold must be a real number, or a tensor of them")
    each = for_each_query("threshold", given.to(queries.device, torch.float32), queries, False)
    return each.expand(list(queries.shape[:-1]) + [1]).flatten()  # noqa: RUF005


def _end_of_group(counts: list[int], first: int) -> int:
    """Of ascending ``counts``, a run that wastes at most half its slots, and has few in all."""
    last = first + 1
    while last < len(counts):
        if counts[last] > 2 * counts[first] or (last + 1 - first) * counts[last] > 1 << 22:
            break
        last += 1
    return last
