"""What happens to search results after the kernel: exclusion and exact re-ranking."""

import torch
from torch import Tensor

from torchpq._inputs import chunk_rows
from torchpq.nn._geometry import pair_scores
from torchpq.nn._lists import is_among


def _taken(
    scores: Tensor, rows: Tensor, order: Tensor, is_dropped: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    """The slots that ``order`` names, with dropped ones made empty."""
    if scores.is_floating_point():
        scores = scores.masked_fill(is_dropped, float("inf" if metric == "l2" else "-inf"))
    else:
        scores = scores.masked_fill(is_dropped, 2147483647)
    return scores.gather(-1, order), rows.masked_fill(is_dropped, -1).gather(-1, order)


def without(
    scores: Tensor, rows: Tensor, ids: Tensor, exclude: Tensor, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    """The first ``k`` results whose ``ids`` are not among their query's ``exclude``."""
    is_barred = is_among(ids, exclude.expand(list(ids.shape[:-1]) + [-1]))  # noqa: RUF005
    order = is_barred.to(torch.uint8).argsort(dim=-1, stable=True)[..., :k]
    return _taken(scores, rows, order, is_barred, metric)


def _stored_scores(queries: Tensor, vectors: Tensor, rows: Tensor, metric: str) -> Tensor:
    """Each query against its own ``rows`` of ``vectors``, in pieces that bound the memory."""
    # A recording must not depend on the batch size, and a compiler fuses the gather anyway.
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or rows.numel() == 0:
        return pair_scores(queries, vectors[rows], metric)
    flat_queries, flat_rows = queries.reshape(-1, queries.size(-1)), rows.reshape(-1, rows.size(-1))
    step = chunk_rows(rows.size(-1) * vectors.size(1), rows.device)
    parts = [
        pair_scores(flat_queries[at : at + step], vectors[flat_rows[at : at + step]], metric)
        for at in range(0, flat_rows.size(0), step)
    ]
    return torch.cat(parts).view(rows.shape)


def reranked(
    queries: Tensor, vectors: Tensor, rows: Tensor, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    """The best ``k`` of the candidate ``rows`` by ``vectors``, by the search ops' rules."""
    rows = rows.sort().values  # ties go to the lowest row
    scores = _stored_scores(queries.detach(), vectors, rows, metric)
    is_empty = (rows < 0) | scores.isnan()
    # NaN sorts last, behind even a real row that scores infinity.
    keys = (scores if metric == "l2" else -scores).masked_fill(is_empty, float("nan"))
    return _taken(scores, rows, keys.argsort(dim=-1, stable=True)[..., :k], is_empty, metric)
