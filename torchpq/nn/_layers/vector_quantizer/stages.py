"""One stage of a ``VectorQuantizer``.

Rows are float32 ``[N, G * d]``, a stage's codebook is float32 ``[G, K, d]``, and labels are int32
``[N, G]``. ``skipped [N, 1]`` marks the rows that take no part. They are zero, with label -1.
"""

import torch
from torch import Tensor

from torchpq._kmeans import looked_up
from torchpq.nn._geometry import unit


def as_seen(rows: Tensor, groups: int, is_cosine: bool) -> Tensor:
    """What a stage compares with its codewords."""
    return unit(rows.unflatten(1, [groups, -1])).flatten(1) if is_cosine else rows


def quantize_stage(rows: Tensor, codebook: Tensor, skipped: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codewords, differentiable in the codebook, and their labels."""
    labels = torch.ops.torchpq._assign(rows.detach(), codebook.detach())
    return codewords_of(codebook, labels).masked_fill_(skipped, 0), labels.masked_fill(skipped, -1)


def codewords_of(codebook: Tensor, labels: Tensor) -> Tensor:
    if not torch.jit.is_tracing() and codebook.size(0) == 1:
        return torch.nn.functional.embedding(labels.squeeze(-1), codebook[0])
    return looked_up(codebook, labels)


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    """``mse_loss(reduction="sum")`` without its comparison of sizes, at which a trace warns."""
    return torch.ops.aten.mse_loss(a, b, 2)


def row_errors(rows: Tensor, codewords: Tensor, groups: int) -> Tensor:
    """The squared distance of each slice to its codeword, ``[N, G]``."""
    left = rows.detach() - codewords.detach()
    return torch.ops.torchpq.l2norm(left.unflatten(1, [groups, -1]), True)
