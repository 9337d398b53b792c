"""All that an index offers a ``ShardedIndex`` beyond its public calls."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchpq._arguments import Array
from torchpq.nn import _fitting
from torchpq.nn._geometry import row_scores
from torchpq.nn._indexes.gradients import attached
from torchpq.nn._indexes.ranking import best_first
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


class Shard:
    def __init__(self, index: VectorIndex) -> None:
        self._index, self.device = index, index._device()
        self.settings, self.largest_id = index._settings(), index._storage.largest_id
        self.row_keys = index._content_keys()  # of the state
        self.learned, self.set_fit = index._learned, index._set_fit

    def sample_size(self) -> int:
        return _fitting.sample_rows(self.settings.get("nlist", 0), self._index._codewords)

    def training_rows(self, x: Any) -> Array:
        self._index._check_empty()
        return _fitting.training_rows(x, self._index.dim, 0, "")

    def editing(self) -> AbstractContextManager[None]:
        """Undoes the changes within it if it ends in an exception."""
        return self._index._editing()

    def give_up(self, ids: Tensor, replace: bool) -> None:
        """Checks the ids that all ranks are adding, and removes those that they replace."""
        index = self._index
        index.remove(index._storage.ids_of(index._claim(ids, [len(ids)], replace)[1]))

    def holds(self, ids: Tensor) -> Tensor:
        return self._index._rows_of(ids) >= 0

    @torch.no_grad()
    def answer(self, k: int, for_gradient: bool, queries: Tensor, **filters: Tensor) -> Found:
        """This shard's candidates, and what the asking rank needs to differentiate them."""
        index, storage = self._index, self._index._storage
        mask = index._allowed_rows(filters["allow"]) if "allow" in filters else None
        barred = index._barred_ids(filters["exclude"], queries) if "exclude" in filters else None
        index._check_intact()
        prepared, scores, rows, ids = index._candidates(queries, k, mask, barred)
        found = {"scores": scores, "ids": ids}
        if index.refine > 0:
            vectors = storage.vectors.rows
            found["refined"] = row_scores(prepared, vectors, rows.clamp_min(0), index._metric)
        if for_gradient:
            needed = ["vectors"] if index.refine > 0 else storage.keys() - {"ids"}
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
        if index.refine > 0:
            best = _best(best | {"scores": best["refined"]}, k, index._metric)
        scores, ids = best["scores"], best["ids"]
        if "lists" not in best or not scores.is_floating_point():
            return scores, ids
        if index.refine > 0:
            return attached(scores, ids, queries, best["vectors"], index._metric, None, None), ids
        frame = index._metric, index.rotation, index._offsets(best["lists"])
        return attached(scores, ids, queries, index._decode(best), *frame), ids
