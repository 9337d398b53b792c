"""What happens to search results after the kernel: exclusion, exact rescoring and ordering."""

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


def _gathered_scores(queries: Tensor, vectors: Tensor, rows: Tensor, metric: str) -> Tensor:
    gathered = torch.nn.functional.embedding(rows, vectors)
    if metric == "linear":  # in the precision that nn.Linear would use
        return (queries.unsqueeze(-2) @ gathered.mT).squeeze(-2)
    return pair_scores(queries, gathered, metric)


def row_scores(queries: Tensor, vectors: Tensor, rows: Tensor, metric: str) -> Tensor:
    """Each query against its own ``rows`` of ``vectors``, in pieces that bound the memory."""
    # A recorded graph must not depend on the batch size.
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_compiling()
    if is_recorded or rows.numel() <= chunk_rows(vectors.size(1), rows.device):
        return _gathered_scores(queries, vectors, rows, metric)
    flat_queries, flat_rows = queries.reshape(-1, queries.size(-1)), rows.reshape(-1, rows.size(-1))
    step = chunk_rows(rows.size(-1) * vectors.size(1), rows.device)
    parts = [
        _gathered_scores(flat_queries[at : at + step], vectors, flat_rows[at : at + step], metric)
        for at in range(0, flat_rows.size(0), step)
    ]
    return torch.cat(parts).view(rows.shape)


def best_first(scores: Tensor, rows: Tensor, k: int, metric: str) -> tuple[Tensor, Tensor, Tensor]:
    """The best ``k`` slots by the search ops' rules, and where each was. Ties keep their order."""
    is_empty, keys = (rows < 0) | scores.isnan(), scores
    if scores.is_floating_point():  # NaN sorts last, behind even a real row that scores infinity
        keys = (scores if metric == "l2" else -scores).masked_fill(is_empty, float("nan"))
    order = keys.argsort(dim=-1, stable=True)[..., :k]
    scores, rows = _taken(scores, rows, order, is_empty, metric)
    return scores, rows, order


def reranked(
    queries: Tensor, vectors: Tensor, rows: Tensor, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    """The best ``k`` of the candidate ``rows`` by ``vectors``."""
    rows = rows.sort().values  # ties go to the lowest row
    scores = row_scores(queries.detach(), vectors, rows.clamp_min(0), metric)
    return best_first(scores, rows, k, metric)[:2]
