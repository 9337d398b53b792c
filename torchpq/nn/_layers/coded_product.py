"""``h @ table.T`` for a table of PQ codes, of which no more than a chunk is ever decoded."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchpq._inputs import chunk_rows
from torchpq.nn._autograd import is_tracked
from torchpq.nn._decoding import decoded
from torchpq.nn._recording import is_exporting


@torch.jit.script_if_tracing
def coded_product(h: Tensor, codebook: Tensor, codes: Tensor, bits: int) -> Tensor:
    """``[Q, N]`` for ``h [Q, D]``, differentiable in ``h`` and ``codebook``."""
    if not torch.jit.is_scripting():
        # An export keeps only a Function's forward, and forward mode needs a rule of its own.
        takes_backward = not is_exporting() and forward_ad._current_level < 0
        if takes_backward and is_tracked([h, codebook]):
            return _DecodingAgain.apply(h, codebook, codes, bits)
    return _product(h, codebook, codes, bits)


def _product(h: Tensor, codebook: Tensor, codes: Tensor, bits: int) -> Tensor:
    chunks = codes.split(chunk_rows(h.size(1), h.device))
    return torch.cat([h @ decoded(chunk, codebook, bits).t() for chunk in chunks], 1)


class _DecodingAgain(torch.autograd.Function):
    """Autograd alone would keep every decoded chunk for backward."""

    generate_vmap_rule = True
    forward = staticmethod(_product)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.bits = inputs[3]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        h, codebook, codes = ctx.saved_tensors
        (m, k, dsub), step = codebook.shape, chunk_rows(h.size(1), h.device)
        wide = torch.promote_types(codebook.dtype, torch.float32)
        for_h = torch.zeros_like(h, dtype=wide)
        for_codebook = torch.zeros_like(codebook, dtype=wide)
        firsts = torch.arange(0, m * k, k, device=h.device)
        negated = -codebook  # or a compiler would keep the forward's equal chunks for use here
        for chunk, part in zip(codes.split(step), upstream.split(step, 1), strict=True):
            if ctx.needs_input_grad[0]:
                for_h = for_h - part @ decoded(chunk, negated, ctx.bits).to(part.dtype)
            if ctx.needs_input_grad[1]:
                rows = torch.ops.torchpq.unpack_codes(chunk, m, ctx.bits) + firsts
                for_rows = (part.t() @ h.to(part.dtype)).to(wide).view(-1, m, dsub)
                sums = torch.ops.aten.embedding_dense_backward(for_rows, rows, m * k, -1, False)
                for_codebook = for_codebook + sums.view(m, k, dsub)
        return for_h.to(h.dtype), for_codebook.to(codebook.dtype), None, None
