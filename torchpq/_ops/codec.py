"""Product and scalar quantization: codes, lookup tables, and the steps of k-means."""

import torch
from torch import Tensor

from torchpq._ops.declaration import declare
from torchpq._ops.layouts import SCALAR_BYTES

CODEBOOK = "float [M, K, dsub]"
VECTORS = "float [..., M * dsub]"
CODES = "uint8 [..., ceil(M * bits / 8)]"


@declare("pq_encode", CODES, codebook=CODEBOOK, x=VECTORS)
def pq_encode(x: Tensor, codebook: Tensor) -> Tensor:
    """The packed codes of ``x [..., M * dsub]``: its nearest in ``codebook [M, K, dsub]``.

    Ties go to the lowest codeword, and a sub-vector with a NaN encodes as 0.
    """
    return torch.ops.torchpq.pq_encode(x, codebook)


@declare("pq_decode", VECTORS, codebook=CODEBOOK, codes=CODES)
def pq_decode(codes: Tensor, codebook: Tensor) -> Tensor:
    """The vectors ``[..., M * dsub]`` that packed ``codes`` stand for, in the codebook's dtype."""
    return torch.ops.torchpq.pq_decode(codes, codebook)


@declare("pack_codes", CODES, indices="integer [..., M]")
def pack_codes(indices: Tensor, bits: int) -> Tensor:
    """Packs integer ``indices [..., M]``, each below ``2**bits``, into Faiss's byte layout."""
    return torch.ops.torchpq.pack_codes(indices, bits)


@declare("unpack_codes", "int64 [..., M]", codes=CODES)
def unpack_codes(codes: Tensor, m: int, bits: int) -> Tensor:
    """The int64 indices ``[..., m]`` held in packed ``codes``, at ``bits`` bits each."""
    return torch.ops.torchpq.unpack_codes(codes, m, bits)


@declare("adc_table", "float32 [..., M, K]", codebook=CODEBOOK, queries=VECTORS)
def adc_table(queries: Tensor, codebook: Tensor, metric: str = "l2") -> Tensor:
    """The score of each sub-vector of ``queries [..., D]`` against each of its codewords.

    ``codebook`` is ``[M, K, dsub]``. Returns float32 ``[..., M, K]``: squared distances for the
    ``metric`` ``"l2"``, inner products for ``"ip"``.
    """
    return torch.ops.torchpq.adc_table(queries, codebook, metric)


@declare(
    "adc_scan",
    "float32 [*, Q, N]",
    table="float [*, Q, M, K]",
    codes="uint8 [*, N, ceil(M * bits / 8)]",
)
def adc_scan(table: Tensor, codes: Tensor) -> Tensor:
    """Sums the entries of ``table [..., Q, M, K]`` that each row of ``codes [..., N, B]`` names.

    Returns float32 ``[..., Q, N]``. Leading dimensions broadcast, as attention heads need.
    """
    return torch.ops.torchpq.adc_scan(table, codes)


@declare("sq_encode", f"uint8 [..., {SCALAR_BYTES}]", "float32 [...]", x="float [..., D]")
def sq_encode(x: Tensor, bits: int = 8) -> tuple[Tensor, Tensor]:
    """Packed integers of 4 or 8 ``bits`` and a float32 scale for each row of ``x [..., D]``.

    A row stands for ``integers * scale``. One that is not finite gets the scale NaN.
    """
    return torch.ops.torchpq.sq_encode(x, bits)


@declare(
    "sq_decode", "float32 [..., D]", codes=f"uint8 [..., {SCALAR_BYTES}]", scales="float [...]"
)
def sq_decode(codes: Tensor, scales: Tensor, dim: int, bits: int = 8) -> Tensor:
    """The float32 vectors ``[..., dim]`` that scalar ``codes`` and their ``scales`` stand for.

    ``bits`` is as it was in :func:`sq_encode`.
    """
    return torch.ops.torchpq.sq_decode(codes, scales, dim, bits)


declare("_assign", "int32 [..., M]", codebook="float [M, C, dsub]", x=VECTORS)
declare(
    "_residuals", "int32 [...]", "float32 [..., D]", centroids="float [C, D]", x="float [..., D]"
)
declare(
    "_centroid_means",
    "float32 [M, k, W / M]",
    "float32 [M, k]",
    x="float [N, W]",
    labels="int32 [N, M]",
    weights="float [N, M]",
)
