"""All that an index offers a ``ShardedIndex`` beyond its public calls."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchpq._arguments import Array
from torchpq.nn import _fitting
from torchpq.nn._geometry import is_tracked
from torchpq.nn._indexes.gradients import attached
from torchpq.nn._indexes.ranking import best_first
from torchpq.nn._indexes.refinement import decoded_vectors
from torchpq.nn._indexes.storage.spans import lists_of
from torchpq.nn._indexes.vector_index import VectorIndex

Found = dict[str, Tensor]


def _best(found: Found, count: int, metric: str) -> Found:
    """The ``count`` best-scoring slots of tensors ``[..., slots]`` or ``[..., slots, D]``."""
    scores, ids, order = best_first(found["scores"], found["ids"], count, metric)
    return {
        name: x.take_along_dim(order if x.dim() == ids.dim() else order[..., None], ids.dim() - 1)
        for name, x in found.items()
    } | {"scores": scores, "ids": ids}


def _refined_in_place(index: VectorIndex, queries: Tensor, rows: Tensor) -> Tensor:
    """The refined score of each of ``rows``, or NaN."""
    scores, ranked = index._refined(queries, rows, rows.size(-1))
    ranked, order = ranked.sort()
    places = torch.searchsorted(ranked, rows.contiguous()).clamp_max(rows.size(-1) - 1)
    is_lost = ranked.gather(-1, places) != rows
    return scores.gather(-1, order.gather(-1, places)).masked_fill(is_lost, torch.nan)


class Shard:
    def __init__(self, index: VectorIndex) -> None:
        self._index, self.device = index, index._device()
        self.settings, self.largest_id = index._settings(), index._storage.largest_id
        self.row_keys = index._content_keys()  # of the state
        self.learned, self.set_fit = index._learned, index._set_fit

    def sample_size(self) -> int:
        return self._index._sample_size()

    def training_rows(self, x: Any) -> Array:
        self._index._check_empty()
        return _fitting.training_rows(x, self._index.dim, 0, "")

    def editing(self) -> AbstractContextManager[None]:
        """Undoes the changes within it if it ends in an exception."""
        return self._index._editing()

    def give_up(self, ids: Tensor, replace: bool) -> None:
        """Checks the ids that all ranks are adding, and removes those that they replace."""
        index = self._index
        if (stale := index._claim(ids, [len(ids)], replace)[1]) is not None:
            index.remove(index._storage.ids_of(stale))

    def is_tracked(self, queries: Any) -> bool:
        """Whether the scores of a search may be differentiated."""
        sources = [queries] if self._index._refines else self._index._sources(queries)
        return is_tracked([x for x in sources if isinstance(x, Tensor)])

    @torch.no_grad()
    def answer(self, k: int, for_gradient: bool, queries: Tensor, **filters: Tensor) -> Found:
        """This shard's candidates, and what the asking rank needs to differentiate them."""
        index, storage = self._index, self._index._storage
        mask = index._allowed_rows(filters["allow"]) if "allow" in filters else None
        barred = index._barred_ids(filters["exclude"], queries) if "exclude" in filters else None
        queries = index._checked_queries(queries, k)
        scores, rows = index._candidates(queries, k, mask, barred)
        found = {"scores": scores, "ids": storage.ids_of(rows)}
        if index._refines:
            found["refined"] = _refined_in_place(index, queries, rows)
        if for_gradient:
            needed = {"vectors", "vector_scales"} if index._refines else storage.keys() - {"ids"}
            found |= {name: storage.columns()[name][rows] for name in sorted(needed)}
            found["lists"] = lists_of(rows, storage.starts, storage.ends)
        return found

    def merge(self, answers: list[Found], queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The scores and ids of one search, from every shard's answer to it."""
        index, slots = self._index, answers[0]["ids"].dim() - 1
        found = {
            name: torch.cat([answer[name] for answer in answers], slots) for name in answers[0]
        }
        best = _best(found, k * max(1, index.refine), index._metric)
        if index._refines:
            best = _best(best | {"scores": best["refined"]}, k, index._metric)
        scores, ids = best["scores"], best["ids"]
        if "lists" not in best or not scores.is_floating_point():
            return scores, ids
        if index._refines:
            vectors = decoded_vectors(best["vectors"], best["vector_scales"], index.vector_center)
            return attached(scores, ids, queries, vectors, index._metric, None), ids
        vectors = index._coded(best, best["lists"])
        return attached(scores, ids, queries, vectors, index._metric, index.rotation), ids
