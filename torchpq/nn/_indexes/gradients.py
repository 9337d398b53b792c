"""Gradients of search scores.

The kernel's scores keep their values. The winners alone are scored again in plain PyTorch, and that
second result lends its gradient. It is built from gathered copies, so a later ``add`` or ``remove``
cannot reach it. The entry points stay scripts inside a trace, which would otherwise freeze their
choice to do nothing.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchpq.nn._geometry import decoded, differentiable_unit, pair_scores, rotated
from torchpq.nn._indexes.storage.spans import lists_of


def is_tracked(tensors: list[Tensor]) -> bool:
    """Whether what is computed from ``tensors`` may be differentiated, backward or forward."""
    # No tensor says that it has a tangent, and unpack_dual does not work under vmap.
    if not torch.jit.is_scripting() and forward_ad._current_level >= 0:
        return True
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def attached(
    scores: Tensor,
    rows: Tensor,
    queries: Tensor,
    vectors: Tensor,
    metric: str,
    rotation: Tensor | None,
    centroids: Tensor | None,
) -> Tensor:
    """``scores`` with the gradient of ``queries`` against the winners' ``centroids + vectors``."""
    is_live = (rows >= 0) & scores.isfinite()
    # A NaN query has only empty slots, but zero times NaN would still reach the codebook.
    queries = torch.where(is_live.any(-1, keepdim=True), queries.float(), 0.0)
    if metric == "cosine":
        queries = differentiable_unit(queries)
    queries = rotated(queries, rotation)
    again = pair_scores(queries, vectors if centroids is None else centroids + vectors, metric)
    return scores.detach() + torch.where(is_live, again - again.detach(), 0.0)


@torch.jit.script_if_tracing
def through_vectors(
    scores: Tensor, rows: Tensor, queries: Tensor, vectors: Tensor, metric: str
) -> Tensor:
    """The scores of whole ``vectors``, differentiable in the queries."""
    if not is_tracked([queries]):
        return scores.detach()
    # A compiler may put indexing off until backward, when the rows have changed, but not this.
    winners = torch.nn.functional.embedding(rows.clamp_min(0), vectors)
    return attached(scores, rows, queries, winners, metric, None, None)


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
    if centroids is not None:
        centroids = centroids[lists_of(rows, list_starts, list_ends)]
    vectors = decoded(codes[rows], codebook, bits)
    return attached(scores, rows, queries, vectors, metric, rotation, centroids)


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
    return attached(scores, rows, queries, vectors, metric, None, offsets)
