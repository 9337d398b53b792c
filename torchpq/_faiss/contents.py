"""What a Faiss index holds, in torchpq's terms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchpq.nn._geometry import unrotated


@dataclass(frozen=True)
class Contents:
    """``rows`` are whole vectors, product codes of ``codebook``, or for ``"hamming"`` bits.

    A product code stands for ``(centroids[list] + codewords) @ rotation``, less absent parts.
    """

    dim: int
    metric: str
    rows: Tensor
    ids: Tensor
    codebook: Tensor | None = None
    rotation: Tensor | None = None
    centroids: Tensor | None = None
    lists: Tensor | None = None
    nprobe: int = 1
    refinement: Tensor | None = None  # for product codes: a whole vector for each row
    refine: int = 0

    def decoded(self) -> "Contents":
        """The whole vectors that the rows stand for, in the same lists."""
        if self.codebook is None:
            return self
        if self.refinement is not None:
            return self.with_whole(self.refinement)
        vectors = torch.ops.torchpq.pq_decode(self.rows, self.codebook)
        if self.centroids is not None:
            vectors += self.centroids[self.lists]
        return self.with_whole(unrotated(vectors, self.rotation))

    def with_whole(self, vectors: Tensor) -> "Contents":
        centroids = None if self.centroids is None else unrotated(self.centroids, self.rotation)
        return Contents(
            self.dim,
            self.metric,
            vectors,
            self.ids,
            centroids=centroids,
            lists=self.lists,
            nprobe=self.nprobe,
        )
