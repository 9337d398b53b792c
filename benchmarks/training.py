"""A training step of a VectorQuantizer: forward, the codebook's update, and backward."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.testing import assert_close

from benchmarks import measure
from benchmarks.measure import Call
from benchmarks.trials import Trial
from torchpq.nn import VectorQuantizer

PEER = "vector-quantize-pytorch"


def stepping(layer: nn.Module, x: Tensor) -> Call:
    """Its first step, which may start the codebook, is made here."""
    x, upstream = x.detach().requires_grad_(), torch.randn_like(x)

    @torch.enable_grad()
    def step() -> Tensor:
        quantized, _, loss = layer(x)
        return torch.autograd.grad([quantized, loss.mean()], x, [upstream, None])[0]

    step()
    return step


def check_step(layer: VectorQuantizer, x: Tensor) -> None:
    """Each stage must choose the nearest codeword, and the codebook must then move."""
    before = layer.codebook.clone()
    quantized, indices, _ = layer(x)
    left = x[:64].double()
    for codebook, chosen in zip(before[:, 0].double(), indices[:64].T, strict=True):
        least = torch.cdist(left, codebook).amin(1)
        left = left - codebook[chosen]
        assert_close(left.norm(dim=1), least, rtol=1e-4, atol=1e-4)
    assert_close(quantized[:64], x[:64] - left.float(), rtol=1e-4, atol=1e-4)
    assert not torch.equal(layer.codebook, before), "the codebook has not moved"


def quantizer_step(device: str, rows: int, dim: int, size: int, stages: int) -> Trial:
    layer, x = (
        VectorQuantizer(dim, size, stages=stages).to(device),
        torch.randn(rows, dim, device=device),
    )
    layer(torch.randn_like(x))
    check_step(layer, x)
    step = stepping(layer, x)

    def peer() -> Call:
        from vector_quantize_pytorch import ResidualVQ, VectorQuantize

        settings = {"dim": dim, "codebook_size": size, "rotation_trick": False}
        theirs = (
            ResidualVQ(num_quantizers=stages, **settings)
            if stages > 1
            else VectorQuantize(**settings)
        )
        return stepping(theirs.to(device), x[None])

    return Trial(
        step,
        {"flops": 2 * rows * dim * size * stages},
        {PEER: peer} if find_spec("vector_quantize_pytorch") else {},
        costs={"peak_bytes": measure.peak_memory(step, device)},
    )
