"""Indexes of scalar codes: an integer for each dimension, and a scale for each vector."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.gradients import through_scalar_codes
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import public
from torchpq.nn._state.settings import (
    Fields,
    Metric,
    Probes,
    Refine,
    RefineBits,
    Results,
    ScalarBits,
    Size,
)


class ScalarCodes(VectorIndex):
    bits: int
    center = Member()  # without lists

    def __init__(self, arguments: Mapping[str, Any], needs_fit: bool) -> None:
        super().__init__(arguments, needs_fit)
        self._storage.declare("codes", torch.uint8, (self.dim * self.bits + 7) // 8)
        self._storage.declare("scales", torch.float32)

    def _origins(self) -> Tensor:
        """``[lists, dim]``: the centre of a flat index is the centroid of its one list."""
        return self.centroids if self._has_lists else self.center

    def _offsets(self, lists: Tensor) -> Tensor | None:
        return self._origins()[lists]

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        residuals = x if self._has_lists else x - self.center
        codes, scales = torch.ops.torchpq.sq_encode(residuals, self.bits)
        return {"codes": codes, "scales": scales}

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        return torch.ops.torchpq.sq_decode(columns["codes"], columns["scales"], self.dim, self.bits)

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes = self._storage.codes.rows, self._storage.scales.rows, self.bits
        center = None if self._has_lists else self.center
        lists, options = self._op_arguments(center, scope, refine)
        return torch.ops.torchpq._search_scalar_codes(queries, *codes, *lists, k, *options)

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        codes = self._storage.codes.rows, self._storage.scales.rows, self.bits
        center = None if self._has_lists else self.center
        lists, options = self._op_arguments(center, scope, 0)
        return torch.ops.torchpq._count_scalar_codes(queries, *codes, *lists, thresholds, *options)

    def _through_codes(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        storage = self._storage
        codes = storage.codes.rows, storage.scales.rows, self.bits
        lists = self._origins(), storage.starts, storage.ends
        return through_scalar_codes(scores, rows, queries, *codes, self._metric, *lists)


@public
class SQIndex(ScalarCodes):
    """Stores ``bits`` bits for each dimension, and scans all vectors for each query.

    ``fit`` may be skipped. It learns a centre, which helps on data far from the origin.

    Args:
        dim: The width of the vectors.
        bits: 8 or 4.
        metric: ``"l2"`` (squared distance), ``"ip"`` or ``"cosine"``.
        k: The number of results, unless a call names another.
        refine: Also store the vectors more precisely, and re-rank the best ``refine * k`` by them.
        refine_bits: 16 or 8, for each dimension of those vectors.
        fields: The name and dtype, int64 or float32, of each value to store with a vector.
    """

    def __init__(
        self,
        dim: Size,
        bits: ScalarBits = 8,
        *,
        metric: Metric = "l2",
        k: Results = 10,
        refine: Refine = 0,
        refine_bits: RefineBits = 16,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals(), needs_fit=False)
        self.register_buffer("center", torch.zeros(1, self.dim, dtype=torch.float32))

    def _keeps_dtype(self, name: str) -> bool:
        return name == "center" or super()._keeps_dtype(name)

    def _learn(
        self, x: Tensor, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        return {"center": x.mean(0, dtype=torch.float64)}


@public
class IVFSQIndex(ScalarCodes):
    """Files each vector under the nearest of ``nlist`` centroids and rounds what is left.

    A query scans only the lists of its ``nprobe`` best centroids. The other arguments are those of
    :class:`SQIndex`.
    """

    def __init__(
        self,
        dim: Size,
        nlist: Size,
        bits: ScalarBits = 8,
        *,
        metric: Metric = "l2",
        nprobe: Probes = 32,
        k: Results = 10,
        refine: Refine = 0,
        refine_bits: RefineBits = 16,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals(), needs_fit=True)
