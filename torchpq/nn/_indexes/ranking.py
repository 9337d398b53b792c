"""What happens to search results after the kernel: exclusion and ordering."""

import torch
from torch import Tensor

from torchpq.nn._indexes.ids import is_among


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


def best_first(scores: Tensor, rows: Tensor, k: int, metric: str) -> tuple[Tensor, Tensor, Tensor]:
    """The best ``k`` slots by the search ops' rules, and where each was. Ties keep their order."""
    is_empty, keys = (rows < 0) | scores.isnan(), scores
    if scores.is_floating_point():  # NaN sorts last, behind even a real row that scores infinity
        keys = (scores if metric == "l2" else -scores).masked_fill(is_empty, float("nan"))
    order = keys.argsort(dim=-1, stable=True)[..., :k]
    scores, rows = _taken(scores, rows, order, is_empty, metric)
    return scores, rows, order
