"""All that an index offers a ``ShardedIndex`` beyond its public calls."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchpq._arguments import Array, as_tensor, checked_int
from torchpq.nn import _fitting
from torchpq.nn._indexes.fields import checked_fields
from torchpq.nn._indexes.filters import Scope, where_tensors
from torchpq.nn._indexes.gradients import attached, whole
from torchpq.nn._indexes.ranking import best_first, merged_ranges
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
    scores, ranked = torch.ops.torchpq._refine(
        queries, rows, *index._refinement(), rows.size(-1), index._metric
    )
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

    def field_entries(self, fields: Any, shape: list[int]) -> dict[str, Tensor]:
        """The checked, flat values of some fields for ids of ``shape``."""
        return checked_fields(fields, self._index._fields(), shape, False)

    # A search is asked on one rank, answered on all, and merged where it was asked.

    def question(self, queries: Any, where: Any, nprobe: Any, **others: Any) -> dict[str, Tensor]:
        """The arguments as tensors. Only the keys of ``where`` have a space in them."""
        index = self._index
        given = {name: as_tensor(name, x) for name, x in others.items() if x is not None}
        given["queries"] = as_tensor("queries", queries)
        given["for_gradient"] = torch.tensor(index._is_tracked(given["queries"]))
        if nprobe is not None and index._has_lists:
            given["nprobe"] = torch.tensor(checked_int("nprobe", nprobe, 1))
        return given if where is None else given | where_tensors(where, index._fields(True))

    def _opened(self, question: dict[str, Tensor], k: int) -> tuple[Tensor, Scope]:
        queries = self._index._checked_queries(question["queries"], k)
        where = {key: x for key, x in question.items() if " " in key}
        nprobe = int(question["nprobe"]) if "nprobe" in question else None
        allow, exclude = question.get("allow"), question.get("exclude")
        return queries, self._index._scope(queries, allow, exclude, dict(where), nprobe)

    def _about(self, rows: Tensor, question: dict[str, Tensor]) -> Found:
        """The ids of ``rows``, and what the asking rank needs to differentiate their scores."""
        index, storage = self._index, self._index._storage
        found = {"ids": storage.ids_of(rows)}
        if question["for_gradient"]:
            needed = storage.columns().keys() - index._column_of.values()
            needed = {"vectors", "vector_scales"} if index._refines else needed
            found |= {name: storage.columns()[name][rows] for name in sorted(needed)}
            found["lists"] = lists_of(rows, storage.starts, storage.ends)
        return found

    def _with_gradient(self, best: Found, queries: Tensor) -> Tensor:
        index, scores = self._index, best["scores"]
        if "lists" not in best or not scores.is_floating_point():
            return scores
        if index._refines:
            vectors = decoded_vectors(best["vectors"], best["vector_scales"], index.vector_center)
            return attached(scores, queries, whole(vectors), index._metric, None)
        vectors = index._coded(best, best["lists"])
        return attached(scores, queries, whole(vectors), index._metric, index.rotation)

    @torch.no_grad()
    def answer(self, question: dict[str, Tensor]) -> Found:
        """This shard's rows that are best by their codes: ``k``, or as many as are refined."""
        index, k = self._index, int(question["k"])
        queries, scope = self._opened(question, k)
        wanted = k * max(1, index.refine)
        if wanted > 4096:
            wanted = max(k, min(wanted, index.ntotal))
            index._check_k(wanted, queries, 60)  # they are sorted again
        scores, rows, _ = index._scan(queries, wanted, scope, 0)
        found = {"scores": scores} | self._about(rows, question)
        if index._refines:
            found["refined"] = _refined_in_place(index, queries, rows)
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
        return self._with_gradient(best, queries), best["ids"]

    @torch.no_grad()
    def answer_range(self, question: dict[str, Tensor]) -> Found:
        queries, scope = self._opened(question, 0)
        limit = int(question["limit"]) if "limit" in question else None
        offsets, scores, rows = self._index._in_range(queries, question["threshold"], scope, limit)
        return {"offsets": offsets, "scores": scores} | self._about(rows, question)

    def merge_ranges(
        self, answers: list[Found], queries: Tensor, limit: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result of one range search, from every shard's answer to it."""
        bounds = [answer.pop("offsets") for answer in answers]
        found = {name: torch.cat([answer[name] for answer in answers]) for name in answers[0]}
        keys = found["scores"] if self._index._ascends() else -found["scores"]
        offsets, order = merged_ranges(bounds, keys, limit)
        best = {name: x[order].unsqueeze(1) for name, x in found.items()}
        if "lists" in best:
            queries = queries.reshape(-1, queries.size(-1)).repeat_interleave(offsets.diff(), 0)
        return offsets, self._with_gradient(best, queries).flatten(), best["ids"].flatten()
