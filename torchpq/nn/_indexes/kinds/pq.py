"""Indexes of product-quantized vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpq.nn._decoding import decoded
from torchpq.nn._fitting import codebook_shape, identity, learn_codebook
from torchpq.nn._geometry import left_out
from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.gradients import through_codes
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import public
from torchpq.nn._state.settings import (
    Bits,
    Fields,
    Flag,
    Metric,
    Probes,
    Refine,
    RefineBits,
    Results,
    Size,
    Width,
)


class ProductCodes(VectorIndex):
    m: int
    bits: int
    rotate: bool
    codebook = Member("_parameters")

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments, needs_fit=True)
        self._rotates = self.rotate or arguments["rotate_to"] is not None
        name = "dim" if arguments["rotate_to"] is None else "rotate_to"
        remedy = f", or pass rotate_to={self._width + -self._width % self.m}"
        shape = codebook_shape(name, self._width, self.m, self.bits, remedy)
        self.codebook = nn.Parameter(torch.zeros(shape, dtype=torch.float32), requires_grad=False)
        self._codewords = shape[1]
        self.rotation = identity(self._width, self.dim) if self._rotates else None
        self._scores_fall_short = self._width < self.dim and self._metric == "l2"
        self._scores_fall_short &= not self._refines
        self._storage.declare("codes", torch.uint8, (self.m * self.bits + 7) // 8)

    def _keeps_dtype(self, name: str) -> bool:
        return name == "codebook" or super()._keeps_dtype(name)

    def _learn(
        self, x: Tensor, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        codebook, rotation = learn_codebook(x, self.codebook.shape, self._rotates, rng, progress)
        return {"codebook": codebook, "rotation": rotation}

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        return {"codes": torch.ops.torchpq.pq_encode(x, self.codebook)}

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        return decoded(columns["codes"], self.codebook, self.bits)

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes = self.codebook, self._storage.codes.rows
        lists, options = self._op_arguments(None, scope, refine)
        scores, rows, ids = torch.ops.torchpq._search_pq_codes(queries, *codes, *lists, k, *options)
        if self._scores_fall_short:
            scores = torch.where(rows < 0, scores, scores + self._shortfall(queries).unsqueeze(-1))
        return scores, rows, ids

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        codes = self.codebook, self._storage.codes.rows
        lists, options = self._op_arguments(None, scope, 0)
        if self._scores_fall_short:
            thresholds = thresholds - self._shortfall(queries)
        return torch.ops.torchpq._count_pq_codes(queries, *codes, *lists, thresholds, *options)

    def _shortfall(self, queries: Tensor) -> Tensor:
        """Each query's squared distance from the axes that are kept."""
        return torch.ops.torchpq.l2norm(left_out(queries.detach(), self.rotation), True)

    def _sources(self, queries: Tensor) -> list[Tensor]:
        return [queries, self.codebook]

    def _through_codes(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        codes = self._storage.codes.rows, self.codebook, self.bits
        lists = self.centroids, self._storage.starts, self._storage.ends
        return through_codes(scores, rows, queries, *codes, self._metric, self.rotation, *lists)


@public
class PQIndex(ProductCodes):
    """Stores each vector as ``m`` codes of ``bits`` bits, and scans them all for each query.

    Args:
        dim: The width of the vectors. ``m`` must divide it, or else ``rotate_to``.
        m: The number of sub-vectors, each with its own codewords.
        bits: Each sub-vector is one of ``2**bits`` codewords.
        metric: ``"l2"`` (squared distance), ``"ip"`` or ``"cosine"``.
        k: The number of results, unless a call names another.
        rotate: Learn a rotation (OPQ) that makes the codes more accurate.
        refine: Also store the vectors more precisely, and re-rank the best ``refine * k`` by them.
        refine_bits: 16 or 8, for each dimension of those vectors.
        rotate_to: Rotate into this many dimensions: the principal axes if they are fewer than
            ``dim``, and padded if they are more. It implies ``rotate``.
        fields: The name and dtype, int64 or float32, of each value to store with a vector.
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
        refine_bits: RefineBits = 16,
        rotate_to: Width = None,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals())
        self.register_buffer("centroids", None)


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
        refine_bits: RefineBits = 16,
        rotate_to: Width = None,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals())
