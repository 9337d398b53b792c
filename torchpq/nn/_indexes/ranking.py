"""Orders search results that come from several ops."""

import torch
from torch import Tensor

from torchpq.nn._indexes.storage.spans import packed_starts, span_rows


def best_first(scores: Tensor, rows: Tensor, k: int, metric: str) -> tuple[Tensor, Tensor, Tensor]:
    """The best ``k`` slots by the search ops' rules, and where each was. Ties keep their order."""
    is_empty, keys = (rows < 0) | scores.isnan(), scores
    worst: float = torch.iinfo(torch.int32).max
    if scores.is_floating_point():  # NaN sorts last, behind even a real row that scores infinity
        keys = (scores if metric == "l2" else -scores).masked_fill(is_empty, torch.nan)
        worst = torch.inf if metric == "l2" else -torch.inf
    order = keys.argsort(dim=-1, stable=True)[..., :k]
    scores, rows = scores.masked_fill(is_empty, worst), rows.masked_fill(is_empty, -1)
    return scores.gather(-1, order), rows.gather(-1, order), order


def merged_ranges(offsets: list[Tensor], keys: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    """Joins range searches of the same queries, whose results follow each other in ``keys``.

    Returns the joint offsets, and the results to take: each query's ``limit`` lowest, ascending.
    """
    sizes = torch.stack(offsets).diff()
    owners = torch.cat([torch.repeat_interleave(own) for own in sizes])
    order = keys.argsort(stable=True)
    order, sizes = order[owners[order].argsort(stable=True)], sizes.sum(0)
    kept = sizes if limit is None else sizes.clamp_max(limit)
    order = order[span_rows(packed_starts(sizes), kept, int(kept.sum()))]
    return torch.nn.functional.pad(kept.cumsum(0), (1, 0)), order
