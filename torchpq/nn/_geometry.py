"""Vector arithmetic whose result does not depend on autocast or TF32."""

import torch
from torch import Tensor

from torchpq._inputs import chunk_rows
from torchpq._kmeans import looked_up


def unit(x: Tensor) -> Tensor:
    """Float32 rows of length 1; zero rows stay zero. The length takes no gradient."""
    lengths = torch.ops.torchpq.l2norm(x.detach()).unsqueeze(-1)
    return x / lengths.clamp_min(1.2e-38)


def differentiable_unit(x: Tensor) -> Tensor:
    """As :func:`unit`, with the true gradient, and none for a zero row."""
    is_zero = (x == 0).all(-1, keepdim=True)
    # Scaling first keeps the squares in range and leaves the gradient as it is.
    scaled = unit(x.masked_fill(is_zero, 1.0))
    return (scaled * scaled.square().sum(-1, keepdim=True).rsqrt()).masked_fill(is_zero, 0.0)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` in float32. It goes through float64, which autocast and TF32 leave alone."""
    return (a.double() @ b.double()).float()


def rotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    return x if rotation is None else exact_product(x, rotation.t())


def unrotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    return x if rotation is None else exact_product(x, rotation)


def decoded(codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
    """``pq_decode``, differentiable in the codebook."""
    return looked_up(codebook, torch.ops.torchpq.unpack_codes(codes, codebook.size(0), bits))


def pair_scores(queries: Tensor, vectors: Tensor, metric: str) -> Tensor:
    """Float32 scores ``[..., R]`` of each of ``queries [..., D]`` with its own ``[..., R, D]``."""
    queries = queries.float().unsqueeze(-2)
    return ((queries - vectors).square() if metric == "l2" else queries * vectors).sum(-1)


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
