"""The private ops that read a few rows of a table, and those of their gradients."""

from torchpq._ops.codec import CODEBOOK
from torchpq._ops.declaration import declare

declare("_take_rows", "uint8 [..., B]", ids="integer [...]", table="uint8 [N, B]")
declare(
    "_row_products",
    "float32 [..., k]",
    weight="float [N, W]",
    x="float [..., W]",
    rows="integer [..., k]",
    bias="float [N]",
)
declare(
    "_query_gradients",
    "float32 [..., D]",
    queries="float [..., D]",
    rows="float_or_bits [..., k, _]",
    upstream="float [..., k]",
    codebook=CODEBOOK,
    centroids="float [C, D]",
    lists="integer [..., k]",
    scales="float [..., k]",
)
declare(
    "_codebook_gradients",
    "float32 [M, K, dsub]",
    codebook=CODEBOOK,
    queries="float [N, M * dsub]",
    rows="uint8 [N, k, ceil(M * bits / 8)]",
    upstream="float [N, k]",
    centroids="float [C, M * dsub]",
    lists="integer [N, k]",
)
