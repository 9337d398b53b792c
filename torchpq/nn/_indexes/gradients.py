"""Gradients of search scores.

The kernel's scores keep their values, and the gradient comes from the winners alone. They are
gathered copies, so a later ``add`` or ``remove`` cannot reach them. The entry points stay scripts
inside a trace, which would otherwise freeze their choice to do nothing.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpq.nn._autograd import gradients_of, is_first_order, is_ordinary, is_tracked
from torchpq.nn._decoding import decoded_plainly, is_fused
from torchpq.nn._geometry import left_out, rotated, unit
from torchpq.nn._indexes.storage.spans import lists_of


class Winners(NamedTuple):
    """The rotated vectors that a search found: ``centroids[lists] + scales * rows``."""

    rows: Tensor  # product codes if there is a codebook, or else scalar codes, or floats
    bits: int  # of codes
    codebook: Tensor | None
    scales: Tensor | None
    centroids: Tensor | None
    lists: Tensor | None  # None for list 0


def whole(vectors: Tensor) -> Winners:
    return Winners(vectors, 8, None, None, None, None)


def _vectors_of(winners: Winners, dim: int) -> Tensor:
    vectors, bits, codebook, scales, centroids, lists = winners
    if codebook is not None:
        vectors = decoded_plainly(vectors, codebook, bits)
    elif scales is not None and vectors.is_floating_point():
        vectors = scales.unsqueeze(-1) * vectors
    elif scales is not None:
        vectors = torch.ops.torchpq.sq_decode(vectors, scales, dim, bits)
    if centroids is None:
        return vectors
    return (centroids[0] if lists is None else centroids[lists]) + vectors


def _scored_plainly(placed: Tensor, winners: Winners, metric: str) -> Tensor:
    placed, vectors = placed.unsqueeze(-2), _vectors_of(winners, placed.size(-1))
    if metric == "l2":
        return (placed - vectors).square().sum(-1)
    return (placed * (unit(vectors) if metric == "cosine" else vectors)).sum(-1)


def _is_live(scores: Tensor) -> Tensor:
    """An empty slot has an infinite score."""
    return scores.abs() < math.inf


def _answered(queries: Tensor, is_live: Tensor) -> Tensor:
    """A NaN query has only empty slots, but zero times NaN would still reach the codebook."""
    return torch.where(is_live.any(-1, keepdim=True), queries, 0.0)


class _Scoring(torch.autograd.Function):
    """Gives scores the gradient of ``_scored_plainly``. A bare tensor would come back as a view."""

    @staticmethod
    def forward(
        ctx: Any,
        placed: Tensor,
        codebook: Tensor | None,
        winners: Winners,
        metric: str,
        scores: list[Tensor],
        is_live: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(placed, is_live, winners.rows, codebook, *winners[3:])
        ctx.bits, ctx.metric = winners.bits, metric
        return scores[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        placed, is_live, rows, codebook, scales, centroids, lists = ctx.saved_tensors
        upstream, unused = upstream.where(is_live, 0.0), [None] * 4
        if not is_first_order(upstream):

            def plain(placed: Tensor, codebook: Tensor | None) -> Tensor:
                winners = Winners(rows, ctx.bits, codebook, scales, centroids, lists)
                return _scored_plainly(_answered(placed, is_live), winners, ctx.metric)

            return *gradients_of(plain, [placed, codebook], upstream), *unused
        for_queries = for_codebook = None
        if ctx.needs_input_grad[0]:
            for_queries = torch.ops.torchpq._query_gradients(
                placed, upstream, rows, codebook, centroids, lists, ctx.metric, scales, ctx.bits
            )
        if ctx.needs_input_grad[1]:
            count, leading = placed.shape[:-1].numel(), placed.dim() - 1
            flat = [
                x if x is None or leading == 1 else x.reshape(count, *x.shape[leading:])
                for x in (placed, upstream, rows, lists)
            ]
            for_codebook = torch.ops.torchpq._codebook_gradients(
                *flat[:3], codebook, centroids, flat[3], ctx.metric
            )
        return for_queries, for_codebook, *unused


def _with_gradient(
    scores: Tensor, is_live: Tensor, placed: Tensor, winners: Winners, metric: str
) -> Tensor:
    if not torch.jit.is_scripting():
        codebook = winners.codebook
        if codebook is None and is_ordinary() and not winners.rows.requires_grad:
            return _Scoring.apply(placed, None, winners, metric, [scores], is_live)
        if codebook is not None and is_fused(codebook):
            # A step, or a fit, may change these before backward.
            if winners.centroids is not None:
                winners = winners._replace(centroids=winners.centroids.clone())
            return _Scoring.apply(placed, codebook.clone(), winners, metric, [scores], is_live)
    return _lent(scores, is_live, _scored_plainly(_answered(placed, is_live), winners, metric))


def _lent(scores: Tensor, is_live: Tensor, lender: Tensor) -> Tensor:
    """``scores``, whose live slots also get the gradient of ``lender``."""
    return scores + torch.where(is_live, lender - lender.detach(), 0.0)


def attached(
    scores: Tensor, queries: Tensor, winners: Winners, metric: str, rotation: Tensor | None
) -> Tensor:
    """``scores`` with the gradient of ``queries`` against ``winners``."""
    scores = scores.detach()
    is_live = _is_live(scores)
    if metric != "cosine" and rotation is None:
        # The caller may write to its queries before backward.
        return _with_gradient(
            scores, is_live, queries.to(torch.float32, copy=True), winners, metric
        )
    queries = _answered(queries.float(), is_live)
    placed = rotated(unit(queries) if metric == "cosine" else queries, rotation)
    scores = _with_gradient(scores, is_live, placed, winners, metric)
    if metric == "l2" and placed.size(-1) < queries.size(-1):
        return _lent(scores, is_live, left_out(queries, rotation).square().sum(-1, keepdim=True))
    return scores


def _copies(column: Tensor, rows: Tensor) -> Tensor:
    """A compiler may put indexing off until backward, when the rows have changed, but not this."""
    if column.dtype == torch.uint8:
        return torch.ops.torchpq._take_rows(rows.clamp_min(0), column)
    return torch.nn.functional.embedding(rows.clamp_min(0), column)


def _scales(column: Tensor, rows: Tensor) -> Tensor:
    return _copies(column.unsqueeze(-1), rows).squeeze(-1)


@torch.jit.script_if_tracing
def through_points(
    scores: Tensor, rows: Tensor, queries: Tensor, points: Tensor, metric: str
) -> Tensor:
    """The scores of whole vectors, differentiable in the queries."""
    if not is_tracked([queries]):
        return scores.detach()
    return attached(scores, queries, whole(_copies(points, rows)), metric, None)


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
    winners = Winners(_copies(values, rows), 8, None, _scales(scales, rows), center[None], None)
    return attached(scores, queries, winners, metric, None)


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
    lists = None if centroids is None else lists_of(rows, list_starts, list_ends)
    winners = Winners(_copies(codes, rows), bits, codebook, None, centroids, lists)
    return attached(scores, queries, winners, metric, rotation)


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
    lists = lists_of(rows, list_starts, list_ends)
    winners = Winners(_copies(codes, rows), bits, None, _scales(scales, rows), centroids, lists)
    return attached(scores, queries, winners, metric, None)
