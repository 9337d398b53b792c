"""The same work in plain PyTorch: the peers to beat, and the truth to check against."""

from collections.abc import Callable

import torch
from torch import Tensor


def _fastest_dtype(x: Tensor) -> torch.dtype:
    return torch.half if x.is_cuda else torch.float


def exact_neighbours(
    queries: Tensor,
    points: Tensor,
    k: int,
    metric: str,
    passes: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Rows [Q, k], from float32 products about the mean, a block of points at a time.

    `passes` says which of some rows [1, n] each query may find. Slots left over hold -1.
    """
    centre = points.mean(0) if metric == "l2" else 0
    queries, step = queries - centre, (2**29 if points.is_cuda else 2**25) // len(queries)
    step = step // 8 if passes else step  # a test may need several int64 for each score
    scores, rows = [], []
    for start in range(0, len(points), step):
        block = points[start : start + step] - centre
        bias = block.square().sum(1) / -2 if metric == "l2" else block.new_zeros(1)
        products = torch.addmm(bias, queries, block.T)
        if passes:
            own = torch.arange(start, start + len(block), device=block.device)
            products.masked_fill_(~passes(own[None]), -torch.inf)
        best = products.topk(min(k, len(block)))
        scores.append(best.values)
        rows.append((best.indices + start).masked_fill(best.values == -torch.inf, -1))
    return torch.cat(rows, 1).gather(1, torch.cat(scores, 1).topk(k).indices)


def recalls(found: Tensor, truth: Tensor) -> Tensor:
    """The share of its true neighbours that was found, for each query that `truth` covers."""
    return (found[: len(truth), :, None] == truth[:, None]).any(1).double().mean(1)


def recall(found: Tensor, truth: Tensor) -> float:
    return recalls(found, truth).mean().item()


class DenseSearch:
    """l2 search over uncompressed vectors: float16 on a GPU, scaled to keep squares in range."""

    def __init__(self, points: Tensor) -> None:
        self.scale = 1 / points.norm(dim=1).max().item()
        self.points = (points * self.scale).to(_fastest_dtype(points))
        self.norms = self.points.square().sum(1)

    def __call__(self, queries: Tensor, k: int) -> object:
        scaled = (queries * self.scale).to(self.points.dtype)
        return torch.addmm(self.norms, scaled, self.points.T, alpha=-2).topk(k, largest=False)


def signs(codes: Tensor) -> Tensor:
    """Binary codes as ±1, whose product is the bit count less twice the Hamming distance."""
    bits = codes[..., None] >> torch.arange(8, dtype=torch.uint8, device=codes.device) & 1
    return bits.flatten(-2).to(_fastest_dtype(codes)) * 2 - 1


def decode(indices: Tensor, codebook: Tensor) -> Tensor:
    return codebook[torch.arange(len(codebook), device=indices.device), indices.long()].flatten(1)


def encode_by_differences(x: Tensor, codebook: Tensor) -> Tensor:
    """Its [N, M, K, dsub] temporary suits a few rows, or torch.compile, which fuses it away."""
    parts = x.unflatten(1, (len(codebook), 1, -1))
    return (parts.float() - codebook.float()).square().sum(-1).argmin(-1).byte()


def encode_by_products(x: Tensor, codebook: Tensor) -> Tensor:
    m, ksub, _ = codebook.shape
    norms, codes = codebook.square().sum(-1)[:, None], []
    for block in x.split(2**28 // (m * ksub)):
        parts = block.unflatten(1, (m, -1)).transpose(0, 1)
        codes.append(torch.baddbmm(norms, parts, codebook.mT, alpha=-2).argmin(-1).T.byte())
    return torch.cat(codes)
