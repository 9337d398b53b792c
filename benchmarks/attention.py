"""One decoding step of attention over codes, with the heads of Llama-3-8B and 2 bits a channel."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torchpq
from benchmarks import measure
from benchmarks.trials import Trial, random_bytes

HEADS, GROUP, M, DSUB = 8, 4, 32, 4
CUDNN = "cuDNN"


def attention_step(device: str, batch: int, tokens: int) -> Trial:
    on_gpu = device == "cuda"
    like = {"dtype": torch.float16 if on_gpu else torch.float32, "device": device}
    queries = 3 * torch.randn(batch, HEADS * GROUP, 1, M * DSUB, **like)
    books = torch.randn(2, HEADS, M, 256, DSUB, **like)
    codes = random_bytes(device, 2, batch, HEADS, tokens, M)
    bounds = torch.tensor([[0] * batch, [tokens] * batch], device=device)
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
