"""Lloyd's k-means, for many problems at once and repeatable to the bit.

The problems lie side by side, as the sub-vectors of a product quantizer do: ``x`` is
``[N, M * D]``, weights and labels are ``[N, M]``, and centroids are ``[M, k, D]``.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._arguments import Array, as_floats, as_tensor, checked_int, checked_weights
from torchpq._inputs import chunk_rows, finite_floats
from torchpq._progress import tracked


def seeded(seed: int) -> np.random.Generator:
    """Draws on the host, so that every device gets the same ones and torch's seed is left alone."""
    return np.random.default_rng(checked_int("seed", seed, -(2**63), np.inf) % 2**64)


def looked_up(centroids: Tensor, labels: Tensor) -> Tensor:
    """The vectors ``[..., M * D]`` that ``labels [..., M]`` name, differentiable in centroids."""
    m, k = centroids.size(0), centroids.size(1)
    rows = labels + torch.arange(0, m * k, k, device=labels.device)
    # Unlike indexing's, this backward stays fast when rows repeat.
    return torch.nn.functional.embedding(rows, centroids.flatten(0, 1)).flatten(-2)


class Lloyd:
    """``m`` problems over the same rows."""

    def __init__(
        self, x: Tensor, m: int, rng: np.random.Generator, weights: Tensor | None = None
    ) -> None:
        self.x, self.m, self.rng = x.contiguous(), m, rng
        self.points = self.x.view(len(x), m, -1)
        self.weights = None
        if weights is not None:
            # A problem with no weight at all has no preference among its rows.
            self.weights = torch.where(weights.any(0), weights.expand(len(x), m), 1.0).contiguous()

    def uniform_start(self, k: int) -> Tensor:
        """``k`` distinct rows, whatever their weights. It leads to clusters of even size."""
        return self.points[self._some_rows(k)].transpose(0, 1).float().contiguous()

    def spread_start(self, k: int) -> Tensor:
        """k-means++, in rounds that draw more and more at once. It leads to a lower error."""
        pool, size = self, max(8192, 16 * k)
        if self.weights is None and len(self.x) > size:
            pool = Lloyd(self.x[self._some_rows(size)], self.m, self.rng)
        drawn = [pool.uniform_start(1) if pool.weights is None else pool._draw(pool.weights, 1)[0]]
        errors, have = None, 1
        while have < k:
            fresh = pool._errors(drawn[-1], pool.assign(drawn[-1]))
            errors = fresh if errors is None else errors.minimum(fresh)
            count = min(k - have, 1 if have < 8 else have // 2)
            drawn.append(pool._draw(errors, count)[0])
            have += count
        return torch.cat(drawn, 1)

    def _some_rows(self, count: int) -> Tensor:
        rows = self.rng.choice(len(self.x), count, replace=False)
        return torch.from_numpy(rows).to(self.x.device)

    def assign(self, centroids: Tensor) -> Tensor:
        return torch.ops.torchpq._assign(self.x, centroids)

    def improve(
        self, centroids: Tensor, iterations: int, label: str = "", progress: bool | None = False
    ) -> Tensor:
        for _ in tracked(range(iterations), label, progress):
            labels = self.assign(centroids)
            means, totals = torch.ops.torchpq._centroid_means(
                self.x, labels, centroids.size(1), self.weights
            )
            if not bool(totals.all()):
                means = self._revived(means, centroids, labels, totals == 0)
            centroids = means
        return centroids

    def _revived(self, means: Tensor, before: Tensor, labels: Tensor, empty: Tensor) -> Tensor:
        """Moves empty clusters to rows drawn by their error. With no error left, they stay."""
        points, is_useful = self._draw(self._errors(means, labels), means.size(1))
        turn = (empty.cumsum(1) - 1).clamp_min(0)
        points = points.take_along_dim(turn[..., None], 1)
        replacements = torch.where(is_useful.gather(1, turn)[..., None], points, before)
        return torch.where(empty[..., None], replacements, means)

    def _errors(self, centroids: Tensor, labels: Tensor) -> Tensor:
        step = chunk_rows(self.x.size(1), self.x.device)
        parts = []
        for x, own in zip(self.x.split(step), labels.split(step), strict=True):
            residuals = (x - looked_up(centroids, own)).view(len(x), self.m, -1)
            parts.append(torch.ops.torchpq.l2norm(residuals, True))
        errors = torch.cat(parts)
        return errors if self.weights is None else errors * self.weights

    @cached_property
    def _luck(self) -> Tensor:
        """The largest of ``odds * luck`` are a sample by those odds, without replacement."""
        waits = self.rng.standard_exponential(len(self.x), dtype=np.float32)
        return torch.from_numpy(waits).to(self.x.device).clamp_min(1e-12).reciprocal()

    def _draw(self, odds: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """``[M, count, D]`` points by ``odds [N, M]``, and whether each had any odds."""
        merit = (odds.T * self._luck).contiguous()
        # topk may order ties as it likes, so each key ends in its row. Floats >= 0 sort as ints.
        rows = torch.arange(len(self.x), device=self.x.device)
        keys = torch.add(rows, merit.view(torch.int32), alpha=2**32).topk(count).values
        problems = torch.arange(self.m, device=self.x.device)[:, None]
        return self.points[keys & (2**32 - 1), problems].float(), keys >= 2**32


@torch.no_grad()
def kmeans(
    x: Array, k: int, *, weights: Any = None, iterations: int = 25, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Clusters the rows of ``x [..., N, D]``; each leading index is a problem of its own.

    ``weights`` are ``[..., N]`` or ``[N]``. Returns float32 centroids ``[..., k, D]`` and each
    row's nearest one as int64 ``[..., N]``, on ``x``'s device. The same arguments give the same
    bits. A cluster that falls empty moves to a row that is badly served. ``seed`` draws the start,
    which is followed by ``iterations`` Lloyd steps.
    """
    x = as_floats("x", as_tensor("x", x))
    k, iterations = checked_int("k", k, 1), checked_int("iterations", iterations, 0)
    if x.dim() < 2 or x.size(-1) == 0:
        raise ValueError(f"x must have shape [..., N, D] with D >= 1, got {list(x.shape)}")
    *batch, count, width = x.shape
    if count < k:
        raise ValueError(f"{k} centroids need at least {k} rows, but x has {count}")
    problems = x.shape[:-2].numel()
    if problems == 0:
        centroids = x.new_empty((*batch, k, width), dtype=torch.float32)
        return centroids, x.new_empty((*batch, count), dtype=torch.int64)

    rows = finite_floats(x.reshape(problems, count, width).transpose(0, 1).flatten(1), 0)
    if weights is not None:
        weights = checked_weights(weights, [(*batch, count), (count,)], x.device)
        weights = weights.reshape(-1, count).T

    lloyd = Lloyd(rows, problems, seeded(seed), weights)
    centroids = lloyd.improve(lloyd.spread_start(k), iterations, "k-means", None)
    labels = lloyd.assign(centroids).T.to(torch.int64, memory_format=torch.contiguous_format)
    return centroids.view(*batch, k, width), labels.view(*batch, count)
