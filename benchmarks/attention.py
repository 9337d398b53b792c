"""Attention over codes, with the heads of Llama-3-8B and 2 bits a channel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torchpq
from benchmarks import measure
from benchmarks.trials import Trial, random_bytes

HEADS, GROUP, M, DSUB = 8, 4, 32, 4
CUDNN = "cuDNN"
PREFILLS = [  # queries, tokens
    (32, 8192, torch.float16),
    (256, 8192, torch.float16),
    (1024, 8192, torch.float16),
    (4096, 32_768, torch.bfloat16),
    (1024, 8192, torch.float32),
]


def _inputs(device: str, batch: int, count: int, tokens: int, dtype: torch.dtype) -> list[Tensor]:
    """`count` queries a head; and codebooks, codes and bounds, each in a pair."""
    return [
        torch.randn(batch, HEADS * GROUP, count, M * DSUB, dtype=dtype, device=device),
        torch.randn(2, HEADS, M, 256, DSUB, dtype=dtype, device=device),
        random_bytes(device, 2, batch, HEADS, tokens, M),
        torch.tensor([[0] * batch, [tokens] * batch], device=device),
    ]


def attention_step(device: str, batch: int, tokens: int) -> Trial:
    on_gpu = device == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    queries, books, codes, bounds = _inputs(device, batch, 1, tokens, dtype)
    queries *= 3
    arguments = queries, *codes, *books, *bounds
    keys, values = (
        torch.stack([torchpq.pq_decode(side[:, head], book[head]) for head in range(HEADS)], 1)
        for side, book in zip(codes, books, strict=True)
    )

    def dense() -> Tensor:
        if not on_gpu:  # A group's heads as the rows of one read each key once, which is fastest.
            rows = queries.view(batch, HEADS, GROUP, -1)
            return scaled_dot_product_attention(rows, keys, values).view_as(queries)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

    wanted = dense().float()
    error = (torchpq.pq_attention(*arguments)[0] - wanted).norm() / wanted.norm()
    assert error < (2e-3 if on_gpu else 1e-5), f"relative error {error:.1e}"
    return Trial(
        lambda: torchpq.pq_attention(*arguments),
        {"bytes": codes.nbytes},
        {CUDNN if on_gpu else "torch": lambda: dense},
        clock=measure.graph_time if on_gpu else measure.wall_time,
    )


def prefill(device: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Many queries, beside decoding the codes first."""
    for count, tokens, dtype in PREFILLS:
        yield f"prefill {count} x {tokens} {dtype}", _prefill(device, count, tokens, dtype)


def _prefill(device: str, count: int, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
    queries, books, codes, bounds = _inputs(device, 1, count, tokens, dtype)

    def ours() -> Tensor:
        return torchpq.pq_attention(queries, *codes, *books, *bounds)[0]

    def decoding_first() -> Tensor:
        keys, values = (
            torchpq.pq_decode(side.transpose(1, 2).flatten(2), book.flatten(0, 1))
            .unflatten(2, (HEADS, -1))
            .transpose(1, 2)
            for side, book in zip(codes, books, strict=True)
        )
        if dtype != torch.float32:
            return scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
        rows = queries.view(1, HEADS, GROUP * count, -1)  # its fused float32 kernel has no groups
        return scaled_dot_product_attention(rows, keys, values).reshape(queries.shape)

    torch.testing.assert_close(ours(), decoding_first(), rtol=0.02, atol=0.01)
    clock = measure.graph_time if device == "cuda" else measure.wall_time
    calls = {"torchpq": ours, "decoding first": decoding_first}
    return {"points": {name: {"ms": 1e3 * clock(call, device)} for name, call in calls.items()}}
