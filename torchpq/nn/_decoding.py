"""``pq_decode``, differentiable in the codebook."""

from typing import Any

import torch
from torch import Tensor

from torchpq._kmeans import looked_up
from torchpq.nn._autograd import gradients_of, is_first_order, is_ordinary, is_tracked

# Beyond this a GPU would need too many passes to sum the gradients of each codeword.
_MOST_FUSED_CODEWORDS = 2**12


def is_fused(codebook: Tensor) -> bool:
    """Whether the ops should compute this codebook's gradient. A script must not call it."""
    is_small = codebook.is_cpu or codebook.size(1) <= _MOST_FUSED_CODEWORDS
    return is_small and is_ordinary()


@torch.jit.script_if_tracing
def decoded(codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
    if codebook.dtype != torch.float64:
        if not is_tracked([codebook]):
            return torch.ops.torchpq.pq_decode(codes, codebook)
        if not torch.jit.is_scripting():  # noqa: SIM102  (a script skips only a branch of its own)
            if is_fused(codebook):
                return _Decoding.apply(codes, codebook, bits)
    return decoded_plainly(codes, codebook, bits)


def decoded_plainly(codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
    return looked_up(codebook, torch.ops.torchpq.unpack_codes(codes, codebook.size(0), bits))


class _Decoding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, codes: Tensor, codebook: Tensor, bits: int) -> Tensor:
        ctx.save_for_backward(codes)
        ctx.shape, ctx.bits = codebook.shape, bits
        return torch.ops.torchpq.pq_decode(codes, codebook)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor | None, None]:
        """The codebook's values play no part, so a step may change them before this."""
        (codes,) = ctx.saved_tensors
        like = torch.empty(ctx.shape, dtype=torch.float32, device=codes.device, requires_grad=True)
        rows, codes = upstream.reshape(-1, upstream.size(-1)), codes.reshape(-1, codes.size(-1))
        if is_first_order(upstream):
            sums = torch.ops.torchpq._codebook_gradients(
                rows, None, codes[:, None], like, None, None, "ip"
            )
        else:
            (sums,) = gradients_of(lambda it: decoded_plainly(codes, it, ctx.bits), [like], rows)
        return None, sums, None
