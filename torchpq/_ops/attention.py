"""Attention over keys and values that are product-quantization codes."""

import torch
from torch import Tensor

from torchpq._ops.declaration import declare

_OUTPUT = "float [batch, G * H, T, M' * dsub']"
_OVER_CODES = {
    "key_codebook": "float [H, M, K, dsub]",
    "value_codebook": "float [H, M', K', dsub']",
    "queries": "float [batch, G * H, T, M * dsub]",
    "key_codes": "uint8 [batch, H, N, ceil(M * bits / 8)]",
    "value_codes": "uint8 [batch, H, N, ceil(M' * bits' / 8)]",
    "starts": "integer [batch]",
    "ends": "integer [batch]",
}

declare(
    "_attend_to_cache",
    _OUTPUT,
    **_OVER_CODES,
    key_basis="float [H, M * dsub, M * dsub]",
    value_basis="float [H, M' * dsub', M' * dsub']",
    keys="float [batch, H, E, M * dsub]",
    values="float [batch, H, E, M' * dsub']",
    sees="bool [batch, T, E]",
)


@declare("pq_attention", _OUTPUT, "float32 [batch, G * H, T]", **_OVER_CODES)
def pq_attention(
    queries: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    key_codebook: Tensor,
    value_codebook: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Softmax attention of every query over the decoded tokens ``starts[b]:ends[b]``.

    Args:
        queries: ``[B, Hq, Q, D]``. ``H`` divides ``Hq``, and neighbouring heads share codes.
        key_codes: uint8 ``[B, H, N, bytes]``. Pass a whole buffer, as a strided view is copied.
        value_codes: The same for values.
        key_codebook: ``[H, M, K, dsub]``, one for each head.
        value_codebook: The same for values, whose ``M``, ``K`` and ``dsub`` may differ.
        starts: ``[B]``, each sequence's first token.
        ends: ``[B]``, one past its last.
        scale: Of the logits; by default ``D ** -0.5``.

    Returns:
        The output ``[B, Hq, Q, D']`` in the queries' dtype, and float32 ``[B, Hq, Q]``, the natural
        log of the softmax's denominator. An empty range gives zeros and ``-inf``.
    """
    return torch.ops.torchpq.pq_attention(
        queries, key_codes, value_codes, key_codebook, value_codebook, starts, ends, scale
    )
