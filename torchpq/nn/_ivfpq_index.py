"""An inverted index of product-quantized vectors."""

import torch
from torch import Tensor

from torchpq._inputs import checked_int
from torchpq.nn._geometry import rotated
from torchpq.nn._quantized_index import QuantizedIndex


class IVFPQIndex(QuantizedIndex):
    """Files each vector under the nearest of ``nlist`` centroids and quantizes what is left.

    A query scans only the lists of its ``nprobe`` best centroids. The other arguments are those of
    :class:`PQIndex`.
    """

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        bits: int = 8,
        *,
        metric: str = "l2",
        nprobe: int = 32,
        k: int = 10,
        rotate: bool = False,
        refine: int = 0,
    ) -> None:
        nlist = checked_int("nlist", nlist, 1)
        super().__init__(dim, nlist, m, bits, metric, k, rotate, refine)
        self.nlist, self.nprobe = nlist, nprobe

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.rotate:
            queries = rotated(queries, self.rotation)
        return torch.ops.torchpq._probe_and_search(
            queries,
            self.centroids,
            self.codebook,
            self._codes,
            self._ids,
            self._list_starts,
            self._list_ends,
            self.nprobe,
            k,
            self._op_metric,
            mask,
        )
