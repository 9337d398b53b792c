"""Indexes of vectors that are stored whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.gradients import through_points
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import public
from torchpq.nn._state.settings import Fields, Metric, Precision, Probes, Results, Size


class Points(VectorIndex):
    dtype: torch.dtype

    def __init__(self, arguments: Mapping[str, Any], needs_fit: bool) -> None:
        super().__init__(arguments, needs_fit)
        self._stores_residuals = False
        self._storage.declare("points", self.dtype, self.dim)

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        return {"points": x.to(self._storage.points.rows.dtype)}

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        return columns["points"].float()

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        points, (lists, options) = (
            self._storage.points.rows,
            self._op_arguments(None, scope, refine),
        )
        return torch.ops.torchpq._search_points(queries, points, *lists, k, *options)

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        points, (lists, options) = self._storage.points.rows, self._op_arguments(None, scope, 0)
        return torch.ops.torchpq._count_points(queries, points, *lists, thresholds, *options)

    def _through_codes(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        return through_points(scores, rows, queries, self._storage.points.rows, self._metric)


@public
class FlatIndex(Points):
    """Stores vectors whole, and scans them all for each query. It needs no ``fit``.

    Args:
        dim: The width of the vectors.
        metric: ``"l2"`` (squared distance), ``"ip"`` or ``"cosine"``.
        k: The number of results, unless a call names another.
        dtype: float32, float16 or bfloat16, in which vectors are stored. Scores are float32.
        fields: The name and dtype, int64 or float32, of each value to store with a vector.
    """

    def __init__(
        self,
        dim: Size,
        *,
        metric: Metric = "l2",
        k: Results = 10,
        dtype: Precision = torch.float32,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals(), needs_fit=False)


@public
class IVFFlatIndex(Points):
    """Files each vector, whole, under the nearest of ``nlist`` centroids.

    A query scans only the lists of its ``nprobe`` best centroids. The other arguments are those of
    :class:`FlatIndex`.
    """

    def __init__(
        self,
        dim: Size,
        nlist: Size,
        *,
        metric: Metric = "l2",
        nprobe: Probes = 32,
        k: Results = 10,
        dtype: Precision = torch.float32,
        fields: Fields = None,
    ) -> None:
        super().__init__(locals(), needs_fit=True)
