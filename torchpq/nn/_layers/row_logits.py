"""Each input against its own few rows of a linear layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchpq._inputs import chunk_rows
from torchpq.nn._autograd import gradients_of, is_ordinary, is_tracked


def is_read_in_place(h: Tensor, weight: Tensor) -> bool:
    """Whether the ops give what ``nn.Linear`` would, without a copy of the weight."""
    is_alike = h.dtype == weight.dtype and h.dtype != torch.float64 and weight.is_contiguous()
    if not torch.jit.is_scripting():
        is_alike = is_alike and not torch.is_autocast_enabled(h.device.type)
    return is_alike


def wants_gradient(h: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return is_tracked([h, weight] if bias is None else [h, weight, bias])


@torch.jit.script_if_tracing
def row_logits(h: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    """``[..., k]`` for ``h [..., D]`` and ``rows [..., k]``."""
    if not is_read_in_place(h, weight):
        return _plainly(h, weight, bias, rows)
    if not wants_gradient(h, weight, bias):
        return _in_place(h, weight, bias, rows)
    if not torch.jit.is_scripting():  # noqa: SIM102  (a script skips only a branch of its own)
        if is_ordinary():
            return _GatheringInBackward.apply(h, weight, bias, rows)
    again = _plainly(h, weight, bias, rows)
    zeros = torch.where(again.isfinite(), again - again.detach(), 0.0)  # a bias may be -inf
    return _in_place(h, weight, bias, rows).detach() + zeros


def _in_place(h: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.torchpq._row_products(h, rows, weight, bias).to(h.dtype)


def _gathered(h: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    return (h.unsqueeze(-2) @ nn.functional.embedding(rows, weight).mT).squeeze(-2)


def _plainly(h: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    """In pieces that bound the memory, but a compiled graph must not depend on the batch size."""
    if torch.compiler.is_compiling() or rows.numel() <= chunk_rows(weight.size(1), rows.device):
        logits = _gathered(h, weight, rows)
    else:
        inputs, own = h.reshape(-1, h.size(-1)), rows.reshape(-1, rows.size(-1))
        step = chunk_rows(rows.size(-1) * weight.size(1), rows.device)
        parts = [
            _gathered(inputs[at : at + step], weight, own[at : at + step])
            for at in range(0, own.size(0), step)
        ]
        logits = torch.cat(parts).view(rows.shape)
    return logits if bias is None else logits + bias[rows].to(logits.dtype)


class _GatheringInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
        ctx.save_for_backward(h, weight, bias, rows)
        return _in_place(h, weight, bias, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *sources, rows = ctx.saved_tensors
        return *gradients_of(partial(_plainly, rows=rows), sources, upstream), None
