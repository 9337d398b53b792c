"""The vectors to be indexed, which may be too many for the device and so stay where they are."""

import numpy as np
import torch
from torch import Tensor

from torchpq._arguments import Array, as_floats, as_tensor
from torchpq._inputs import chunks, finite_floats
from torchpq._kmeans import seeded
from torchpq.nn._geometry import unit


class Corpus:
    """Reads ``x [N, dim]`` once, to check it and to find the rows that are copies of each other."""

    def __init__(self, x: Array, metric: str, device: torch.device, progress: bool | None) -> None:
        self.x, self.metric, self.device = x, metric, device
        self.count, self.dim = int(x.shape[0]), int(x.shape[1])
        factors = torch.from_numpy(seeded(0).integers(2**63, size=self.dim)).to(device)
        hashes, largest = [], []
        for start, chunk in chunks(x, device, "reading", progress):
            chunk = self.prepared(finite_floats(chunk, start)) + 0.0  # which turns -0.0 into 0.0
            hashes.append((chunk.view(torch.int32) * factors).sum(1))
            largest.append(torch.stack(chunk.aminmax()).abs())
        self.fits_half = bool(torch.cat(largest).max() <= torch.finfo(torch.float16).max)
        ordered, self.by_group = torch.cat(hashes).sort(stable=True)
        # Equal rows form a group, and lie side by side in by_group.
        self.group_sizes = ordered.unique_consecutive(return_counts=True)[1]

    def prepared(self, x: Tensor) -> Tensor:
        """As an index compares them."""
        floats = as_floats("x", x.detach().to(self.device))
        return unit(floats) if self.metric == "cosine" else floats.float()

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if isinstance(rows, slice):
            return self.prepared(as_tensor("x", self.x[rows]))
        if isinstance(self.x, Tensor):
            return self.prepared(self.x.index_select(0, rows.to(self.x.device)))
        return self.prepared(as_tensor("x", self.x[rows.cpu().numpy()]))

    def knn(self, queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Exact, and with the scores turned so that they ascend."""
        metric = "l2" if self.metric == "l2" else "ip"
        scores, rows = torch.ops.torchpq.knn(queries, points, k, metric)
        return scores if metric == "l2" else -scores, rows

    def distinct_rows(self, count: int, rng: np.random.Generator) -> Tensor:
        """``[at most count, C]``: different vectors, each as all its rows, padded with -1."""
        groups = rng.choice(len(self.group_sizes), min(count, len(self.group_sizes)), replace=False)
        chosen = torch.from_numpy(groups).to(self.device)
        sizes = self.group_sizes[chosen]
        # One vector with very many copies, as a zero may have, would widen every search.
        is_usual = sizes <= 2 * sizes.median() + 6
        sizes, ends = sizes[is_usual, None], self.group_sizes.cumsum(0)[chosen[is_usual], None]
        steps = torch.arange(int(sizes.max()), device=self.device)
        rows = self.by_group[(ends - sizes + steps).clamp_max(self.count - 1)]
        return rows.masked_fill(steps >= sizes, -1)
