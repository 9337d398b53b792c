"""A flat index of product-quantized vectors."""

import torch
from torch import Tensor

from torchpq.nn._geometry import rotated
from torchpq.nn._quantized_index import QuantizedIndex


class PQIndex(QuantizedIndex):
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
        dim: int,
        m: int,
        bits: int = 8,
        *,
        metric: str = "l2",
        k: int = 10,
        rotate: bool = False,
        refine: int = 0,
    ) -> None:
        super().__init__(dim, None, m, bits, metric, k, rotate, refine)

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        codes, mask = self._filled(mask)
        queries = rotated(queries, self.rotation)
        scores, rows = torch.ops.torchpq.pq_search(
            queries, self.codebook, codes, k, self._op_metric, mask
        )
        return scores, rows, self._ids.take(rows)
