"""Learns the coarse centroids of an inverted index.

For the inner product and the cosine they all have one length. The nearest centroid is then the one
with the largest inner product, so a vector is filed where a query like it will probe. The length
changes no list and no probe, but it decides how well the residuals can be coded.
"""

import numpy as np
import torch
from torch import Tensor

from torchpq._kmeans import Lloyd, looked_up, seeded
from torchpq._progress import tracked
from torchpq.nn._fitting import codebook_rows, subset
from torchpq.nn._geometry import unit

TRIAL_ROWS, TRIAL_QUERIES, TRIAL_K, TRIAL_ITERATIONS = 8192, 1024, 16, 6
TRIAL_SHARES = 1.0, 0.8, 0.6, 0.4, 0.2


def learn_centroids(
    x: Tensor,
    count: int,
    metric: str,
    codebook: Tensor | None,
    rng: np.random.Generator,
    progress: bool | None,
    iterations: int = 20,
) -> Tensor:
    """``codebook``, if any, has the shape of the one that will code the residuals."""
    lloyd = Lloyd(x, 1, rng)
    centroids = lloyd.uniform_start(count)
    if metric == "l2":
        return lloyd.improve(centroids, iterations, "centroids", progress)[0]

    length = torch.ops.torchpq.l2norm(x).mean()
    for _ in tracked(range(iterations), "centroids", progress):
        centroids = lloyd.improve(_directions(centroids) * length, 1)
    directions = _directions(centroids[0])
    trial = _Trial(subset(x, TRIAL_ROWS, rng), directions, metric, rng)
    if codebook is None or codebook.size(0) * codebook.size(2) != x.size(1):
        return directions * trial.reach
    length, codebook = trial.best_for(codebook.size(0), min(codebook.size(1), 256))
    sample = subset(x, max(64 * count, codebook_rows(codebook.size(1))), rng)
    return _aimed(directions * length, length, sample, codebook, rng)


def _directions(x: Tensor) -> Tensor:
    """Unit rows. A zero row gets some direction: at the origin it would draw from every list."""
    return unit(torch.where(x.any(-1, keepdim=True), x, 1.0))


class _Trial:
    """Searches among a few rows, by which to choose the length of the centroids."""

    def __init__(
        self, x: Tensor, directions: Tensor, metric: str, rng: np.random.Generator
    ) -> None:
        self.x, self.metric, self.seed = x, metric, int(rng.integers(2**32))
        self.queries = subset(x, TRIAL_QUERIES, rng)
        self.winners = self._search(x)
        reaches, lists = torch.ops.torchpq.knn(x, directions, 1, "ip")
        self.directions = directions[lists.flatten()]
        # The length that leaves the shortest residuals for the vectors that win searches.
        reaches = reaches[self.winners]
        self.reach = reaches.where(reaches > 0, torch.nan).nanmedian().nan_to_num()

    def _search(self, rows: Tensor) -> Tensor:
        rows = unit(rows) if self.metric == "cosine" else rows
        return torch.ops.torchpq.knn(self.queries, rows, min(len(rows), TRIAL_K), "ip")[1]

    def best_for(self, m: int, codewords: int) -> tuple[Tensor, Tensor]:
        """The length at which a rough codebook finds the most winners, and that codebook.

        Short residuals need not suit a product code: taking a centroid away blurs what each
        sub-vector has of its own, such as a bounded range or many zeros.
        """
        codebooks, hits = [], []
        for share in TRIAL_SHARES:
            centroids = self.directions * (self.reach * share)
            lloyd = Lloyd(self.x - centroids, m, seeded(self.seed))
            codebooks.append(lloyd.improve(lloyd.uniform_start(codewords), TRIAL_ITERATIONS))
            found = self._search(centroids + looked_up(codebooks[-1], lloyd.assign(codebooks[-1])))
            hits.append((found.unsqueeze(2) == self.winners.unsqueeze(1)).sum())
        best = int(torch.stack(hits).argmax())
        return self.reach * TRIAL_SHARES[best], codebooks[best]


def _aimed(
    centroids: Tensor, length: Tensor, x: Tensor, codebook: Tensor, rng: np.random.Generator
) -> Tensor:
    """Turns each centroid toward the error that the shared codebook leaves in its list."""
    lists = torch.ops.torchpq._assign(x, centroids.unsqueeze(0))
    for _ in range(2):
        lloyd = Lloyd(x - centroids[lists.flatten()], len(codebook), rng)
        codebook = lloyd.improve(codebook, 1)
        errors = lloyd.x - looked_up(codebook, lloyd.assign(codebook))
        shifts = torch.ops.torchpq._centroid_means(errors, lists, len(centroids), None)[0]
        centroids = _directions(centroids + shifts[0]) * length
    return centroids
