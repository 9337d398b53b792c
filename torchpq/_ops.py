"""Typed twins of the ops in ``torch.ops.torchpq``. All of them script, trace and compile.

Floating-point inputs are float32, float16 or bfloat16, with any strides, and are summed in float32.
No output has a ``grad_fn``. A ``codebook`` is ``[M, 2**bits, dsub]``, and ``codes`` are uint8
``[..., ceil(M * bits / 8)]``, least significant bit first.
"""

import torch
from torch import Tensor


def pq_encode(x: Tensor, codebook: Tensor) -> Tensor:
    """The packed codes of the codewords nearest to ``x [..., M * dsub]``.

    Ties go to the lowest codeword, and a sub-vector with a NaN encodes as 0.
    """
    return torch.ops.torchpq.pq_encode(x, codebook)


def pq_decode(codes: Tensor, codebook: Tensor) -> Tensor:
    """The vectors ``[..., M * dsub]`` that packed ``codes`` stand for, in the codebook's dtype."""
    return torch.ops.torchpq.pq_decode(codes, codebook)


def pack_codes(indices: Tensor, bits: int) -> Tensor:
    """Packs integer ``indices [..., M]``, each below ``2**bits``, into Faiss's byte layout."""
    return torch.ops.torchpq.pack_codes(indices, bits)


def unpack_codes(codes: Tensor, m: int, bits: int) -> Tensor:
    """The int64 indices ``[..., m]`` held in packed ``codes``."""
    return torch.ops.torchpq.unpack_codes(codes, m, bits)


def adc_table(queries: Tensor, codebook: Tensor, metric: str = "l2") -> Tensor:
    """The score of each sub-vector of ``queries [..., D]`` against each of its codewords.

    Returns float32 ``[..., M, K]``: squared distances for ``"l2"``, inner products for ``"ip"``.
    """
    return torch.ops.torchpq.adc_table(queries, codebook, metric)


def adc_scan(table: Tensor, codes: Tensor) -> Tensor:
    """Sums the entries of ``table [..., Q, M, K]`` that each row of ``codes [..., N, B]`` names.

    Returns float32 ``[..., Q, N]``. Leading dimensions broadcast, as attention heads need.
    """
    return torch.ops.torchpq.adc_scan(table, codes)


def pq_search(
    queries: Tensor,
    codebook: Tensor,
    codes: Tensor,
    k: int,
    metric: str = "l2",
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The best ``k`` rows of ``codes [N, B]`` for each of ``queries [..., D]``.

    It is :func:`knn` over ``pq_decode(codes, codebook)``, which is never formed.
    """
    return torch.ops.torchpq.pq_search(queries, codebook, codes, k, metric, mask)


def ivfpq_search(
    queries: Tensor,
    probes: Tensor,
    centroids: Tensor,
    codebook: Tensor,
    codes: Tensor,
    list_starts: Tensor,
    list_ends: Tensor,
    k: int,
    metric: str = "l2",
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`pq_search` within the lists that ``probes [..., P]`` name for each query.

    List ``l`` holds rows ``list_starts[l]:list_ends[l]`` of ``codes``, and each of its rows stands
    for ``centroids[l] + decode(code)``. Lists may leave gaps but must not overlap. Probe ``-1`` is
    skipped, and a repeated probe counts once.
    """
    return torch.ops.torchpq.ivfpq_search(
        queries, probes, centroids, codebook, codes, list_starts, list_ends, k, metric, mask
    )


def knn(
    queries: Tensor, points: Tensor, k: int, metric: str = "l2", mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best ``k`` rows of ``points [N, D]`` for each of ``queries [..., D]``.

    Returns float32 scores and int64 rows, ``[..., k]``, best first with ties to the lowest row.
    ``"l2"`` scores are squared distances and ``"ip"`` scores are inner products. A row that scores
    NaN, or is false in the bool ``mask [N]``, is never returned. Slots left over hold row ``-1``
    and ``+inf`` (l2) or ``-inf`` (ip).
    """
    return torch.ops.torchpq.knn(queries, points, k, metric, mask)


def l2norm(x: Tensor, squared: bool = False) -> Tensor:
    """The length of each row of ``x [..., D]``, in float32 (float64 for float64 input).

    It neither overflows nor underflows where the result fits.
    """
    return torch.ops.torchpq.l2norm(x, squared)


def argmax(x: Tensor) -> Tensor:
    """``torch.argmax(x, -1)``, NaN and ties included."""
    return torch.ops.torchpq.argmax(x)


def lsh_encode(x: Tensor) -> Tensor:
    """The sign bits of ``x [..., D]`` as uint8: ``numpy.packbits(x > 0, axis=-1)``."""
    return torch.ops.torchpq.lsh_encode(x)


def hamming_topk(
    queries: Tensor, codes: Tensor, k: int, sorted: bool = True, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The ``k`` rows of uint8 ``codes [N, B]`` with the fewest bits unlike ``queries [..., B]``.

    Returns int32 distances and int64 rows, ``[..., k]``, nearest first with ties to the lowest
    row; ``sorted=False`` gives the same rows in row order. Slots left over hold row ``-1`` and the
    largest int32.
    """
    return torch.ops.torchpq.hamming_topk(queries, codes, k, sorted, mask)
