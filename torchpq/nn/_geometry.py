"""Vector arithmetic whose result does not depend on autocast or TF32."""

import torch
from torch import Tensor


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


def pair_scores(queries: Tensor, vectors: Tensor, metric: str) -> Tensor:
    """Float32 scores ``[..., R]`` of each of ``queries [..., D]`` with its own ``[..., R, D]``."""
    queries = queries.float().unsqueeze(-2)
    return ((queries - vectors).square() if metric == "l2" else queries * vectors).sum(-1)
