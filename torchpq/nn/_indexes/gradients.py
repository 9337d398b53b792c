"""Gradients of search scores.

The kernel's scores keep their values. The winners alone are scored again in plain PyTorch, and that
second result lends its gradient. It is built from gathered copies, so a later ``add`` or ``remove``
cannot reach it. The entry points stay scripts inside a trace, which would otherwise freeze their
choice to do nothing.
"""

import torch
from torch import Tensor

from torchpq.nn._geometry import decoded, is_tracked, left_out, rotated, unit
from torchpq.nn._indexes.refinement import decoded_vectors
from torchpq.nn._indexes.storage.spans import lists_of


def attached(
    scores: Tensor,
    rows: Tensor,
    queries: Tensor,
    vectors: Tensor,
    metric: str,
    rotation: Tensor | None,
) -> Tensor:
    """``scores`` with the gradient of ``queries`` against the winners' rotated ``vectors``."""
    is_live = (rows >= 0) & scores.isfinite()
    # A NaN query has only empty slots, but zero times NaN would still reach the codebook.
    queries = torch.where(is_live.any(-1, keepdim=True), queries.float(), 0.0).unsqueeze(-2)
    if metric == "cosine":
        queries, vectors = unit(queries), unit(vectors)
    placed = rotated(queries, rotation)
    again = ((placed - vectors).square() if metric == "l2" else placed * vectors).sum(-1)
    if metric == "l2" and placed.size(-1) < queries.size(-1):
        again = again + left_out(queries, rotation).square().sum(-1)
    return scores.detach() + torch.where(is_live, again - again.detach(), 0.0)


def _copies(column: Tensor, rows: Tensor) -> Tensor:
    """A compiler may put indexing off until backward, when the rows have changed, but not this."""
    return torch.nn.functional.embedding(rows.clamp_min(0), column)


@torch.jit.script_if_tracing
def through_points(
    scores: Tensor, rows: Tensor, queries: Tensor, points: Tensor, metric: str
) -> Tensor:
    """The scores of whole vectors, differentiable in the queries."""
    if not is_tracked([queries]):
        return scores.detach()
    return attached(scores, rows, queries, _copies(points, rows), metric, None)


@torch.jit.script_if_tracing
def through_refinement(
    scores: Tensor,
    rows: Tensor,
    queries: Tensor,
    values: Tensor,
    scales: Tensor,
    center: Tensor,
    metric: str,
) -> Tensor:
    """Refined ``scores``, differentiable in the queries."""
    if not is_tracked([queries]):
        return scores.detach()
    own_scales = _copies(scales.unsqueeze(-1), rows).squeeze(-1)
    vectors = decoded_vectors(_copies(values, rows), own_scales, center)
    return attached(scores, rows, queries, vectors, metric, None)


@torch.jit.script_if_tracing
def through_codes(
    scores: Tensor,
    rows: Tensor,
    queries: Tensor,
    codes: Tensor,
    codebook: Tensor,
    bits: int,
    metric: str,
    rotation: Tensor | None,
    centroids: Tensor | None,
    list_starts: Tensor,
    list_ends: Tensor,
) -> Tensor:
    """Quantized ``scores``, differentiable in the queries and the codebook."""
    if not is_tracked([queries, codebook]):
        return scores.detach()
    vectors = decoded(codes[rows], codebook, bits)
    if centroids is not None:
        vectors = centroids[lists_of(rows, list_starts, list_ends)] + vectors
    return attached(scores, rows, queries, vectors, metric, rotation)


@torch.jit.script_if_tracing
def through_scalar_codes(
    scores: Tensor,
    rows: Tensor,
    queries: Tensor,
    codes: Tensor,
    scales: Tensor,
    bits: int,
    metric: str,
    centroids: Tensor,
    list_starts: Tensor,
    list_ends: Tensor,
) -> Tensor:
    """The scores of scalar codes, differentiable in the queries."""
    if not is_tracked([queries]):
        return scores.detach()
    vectors = torch.ops.torchpq.sq_decode(codes[rows], scales[rows], centroids.size(1), bits)
    offsets = centroids[lists_of(rows, list_starts, list_ends)]
    return attached(scores, rows, queries, offsets + vectors, metric, None)
