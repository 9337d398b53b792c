"""Indexes of product-quantized vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpq.nn._fitting import codebook_shape, identity, learn_codebook
from torchpq.nn._geometry import decoded
from torchpq.nn._indexes.gradients import is_tracked, through_codes
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import public
from torchpq.nn._state.settings import Bits, Flag, Metric, Probes, Refine, Results, Size


class ProductCodes(VectorIndex):
    m: int
    bits: int
    rotate: bool
    codebook = Member("_parameters")

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments, needs_fit=True)
        shape = codebook_shape("dim", self.dim, self.m, self.bits)
        self.codebook = nn.Parameter(torch.zeros(shape, dtype=torch.float32), requires_grad=False)
        self._codewords = shape[1]
        self.rotation = identity(self.dim) if self.rotate else None
        self._storage.declare("codes", torch.uint8, (self.m * self.bits + 7) // 8)

    def _keeps_dtype(self, name: str) -> bool:
        return name == "codebook" or super()._keeps_dtype(name)

    def _learn(
        self, x: Tensor, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        codebook, rotation = learn_codebook(x, self.codebook.shape, self.rotate, rng, progress)
        return {"codebook": codebook, "rotation": rotation}

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        return {"codes": torch.ops.torchpq.pq_encode(x, self.codebook.detach())}

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        return decoded(columns["codes"], self.codebook, self.bits)

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        codebook = self.codebook
        if not (is_tracked([queries, codebook]) or torch.jit.is_tracing()):
            return scores
        codes = self._storage.codes.rows, codebook, self.bits
        lists = self.centroids, self._storage.starts, self._storage.ends
        return through_codes(scores, rows, queries, *codes, self._metric, self.rotation, *lists)


@public
class PQIndex(ProductCodes):
    """Stores each vector as ``m`` codes of ``bits`` bits, and scans them all for each query.

    Args:
        dim: The width of the vectors, a multiple of ``m``.
        metric: ``"l2"`` (squared distance), ``"ip"`` or ``"cosine"``.
        k: The number of results, unless a call names another.
        rotate: Learn a rotation (OPQ) that makes the codes more accurate.
        refine: Also store float16 vectors, and re-rank the best ``refine * k`` by them.
    """

    def __init__(
        self,
        dim: Size,
        m: Size,
        bits: Bits = 8,
        *,
        metric: Metric = "l2",
        k: Results = 10,
        rotate: Flag = False,
        refine: Refine = 0,
    ) -> None:
        super().__init__(locals())
        self.register_buffer("centroids", None)

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        codebook, codes = self.codebook, self._storage.codes.rows
        return torch.ops.torchpq._search_pq_codes(
            queries, codebook, codes, *self._lists(None), k, self._op_metric, mask
        )


@public
class IVFPQIndex(ProductCodes):
    """Files each vector under the nearest of ``nlist`` centroids and quantizes what is left.

    A query scans only the lists of its ``nprobe`` best centroids. The other arguments are those of
    :class:`PQIndex`.
    """

    def __init__(
        self,
        dim: Size,
        nlist: Size,
        m: Size,
        bits: Bits = 8,
        *,
        metric: Metric = "l2",
        nprobe: Probes = 32,
        k: Results = 10,
        rotate: Flag = False,
        refine: Refine = 0,
    ) -> None:
        super().__init__(locals())

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        storage, codebook, centroids = self._storage, self.codebook, self.centroids
        stored = storage.codes.rows, storage.ids.rows, storage.starts, storage.ends
        return torch.ops.torchpq._probe_and_search(
            queries, centroids, codebook, *stored, self.nprobe, k, self._op_metric, mask
        )
