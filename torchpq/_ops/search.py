"""The searches. Each returns scores and rows."""

import torch
from torch import Tensor

from torchpq._ops.codec import CODEBOOK, VECTORS
from torchpq._ops.declaration import declare
from torchpq._ops.layouts import SCALAR_BYTES

TOP_K = "float32 [..., k]", "int64 [..., k]"
MASK = "bool [N]"
PQ_ROWS = {"codebook": CODEBOOK, "queries": VECTORS, "codes": "uint8 [N, ceil(M * bits / 8)]"}
LISTS = {
    "centroids": "float [L, M * dsub]",
    "list_starts": "integer [L]",
    "list_ends": "integer [L]",
}


@declare("knn", *TOP_K, points="float [N, D]", queries="float [..., D]", mask=MASK)
def knn(
    queries: Tensor, points: Tensor, k: int, metric: str = "l2", mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best ``k`` rows of ``points [N, D]`` for each of ``queries [..., D]``.

    Returns float32 scores and int64 rows, ``[..., k]``, best first with ties to the lowest row.
    ``metric`` is ``"l2"`` for squared distances or ``"ip"`` for inner products. A row that scores
    NaN, or is false in the bool ``mask [N]``, is never returned. Slots left over hold row ``-1``
    and ``+inf`` (l2) or ``-inf`` (ip).
    """
    return torch.ops.torchpq.knn(queries, points, k, metric, mask)


@declare("pq_search", *TOP_K, **PQ_ROWS, mask=MASK)
def pq_search(
    queries: Tensor,
    codebook: Tensor,
    codes: Tensor,
    k: int,
    metric: str = "l2",
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The best ``k`` rows of ``codes [N, B]`` for each of ``queries [..., D]``.

    It is :func:`knn` over ``pq_decode(codes, codebook)``, which is never formed. ``metric`` and
    ``mask`` are as there.
    """
    return torch.ops.torchpq.pq_search(queries, codebook, codes, k, metric, mask)


@declare("ivfpq_search", *TOP_K, **PQ_ROWS, **LISTS, probes="integer [..., P]", mask=MASK)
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
    skipped, and a repeated probe counts once. The other arguments are those of :func:`pq_search`.
    """
    return torch.ops.torchpq.ivfpq_search(
        queries, probes, centroids, codebook, codes, list_starts, list_ends, k, metric, mask
    )


@declare(
    "hamming_topk",
    "int32 [..., k]",
    TOP_K[1],
    codes="uint8 [N, B]",
    queries="uint8 [..., B]",
    mask=MASK,
)
def hamming_topk(
    queries: Tensor, codes: Tensor, k: int, sorted: bool = True, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The ``k`` rows of uint8 ``codes [N, B]`` with the fewest bits unlike ``queries [..., B]``.

    Returns int32 distances and int64 rows, ``[..., k]``, nearest first with ties to the lowest row;
    ``sorted=False`` gives the same rows in row order. Slots left over hold row ``-1`` and the
    largest int32. A row that is false in the bool ``mask [N]`` is never returned.
    """
    return torch.ops.torchpq.hamming_topk(queries, codes, k, sorted, mask)


# The whole search of an index, flat or inverted.
FOUND = *TOP_K, TOP_K[1]
FINE = {"vectors": "fine [N, Q]", "vector_scales": "float [N]", "vector_center": "float [Q]"}
FILTER = {
    "mask": MASK,
    "columns": "field [N]",
    "values": "field [...?, _]",
    "exclude": "integer [...?, _]",
}
declare("_probe_and_search", *FOUND, **PQ_ROWS, ids="integer [N]", **LISTS, mask=MASK)
declare("_refine", *TOP_K, queries="float [..., Q]", rows="integer [..., R]", **FINE)


def _declare_index(kind: str, width: str, sizing: dict[str, str], **rest: str) -> None:
    """Its search and its count. ``sizing`` are the tensors that fix the ``width`` of the rows."""
    placing = {"rotation": f"float [{width}, Q]", "queries": "float [..., Q]"}
    lists = LISTS | {"centroids": f"float [L, {width}]"}
    inputs = sizing | placing | rest | {"ids": "integer [N]"} | lists | FINE | FILTER
    scores = "distance [..., k]" if kind == "bits" else FOUND[0]
    declare(f"_search_{kind}", scores, *FOUND[1:], **inputs)
    declare(f"_count_{kind}", "int64 [...]", **inputs, thresholds="float [...]")


_declare_index("pq_codes", "M * dsub", {"codebook": CODEBOOK}, codes=PQ_ROWS["codes"])
_declare_index("points", "D", {"points": "float [N, D]"})
_declare_index("scalar_codes", "D", {}, codes=f"uint8 [N, {SCALAR_BYTES}]", scales="float [N]")
_declare_index(
    "bits",
    "D",
    {"codes": "uint8 [N, B]"},
    queries="float_or_bits [..., Q]",
    hashed="uint8 [..., B]",
)
