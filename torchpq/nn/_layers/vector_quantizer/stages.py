"""The stages of a ``VectorQuantizer``, with their loss and its gradient.

Rows are ``[N, G * d]``, and the codebooks of the stages in use are float32 ``[S, G, K, d]``.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpq._arguments import as_floats
from torchpq._kmeans import looked_up
from torchpq._ops import quantizer  # noqa: F401  (declares the ops)
from torchpq.nn._autograd import is_ordinary, is_tracked
from torchpq.nn._geometry import unit


class Stages(NamedTuple):
    """What the stages made of some rows. A row that is not usable is zero, with index -1."""

    quantized: Tensor  # [N, G * d]
    indices: Tensor  # [N, S * G]
    clusters: Tensor  # [S, N, G]: the index among the codewords of all stages
    errors: Tensor  # [S, N, G]: squared
    inputs: Tensor  # [S, N, G * d]: what each stage compared with its codewords
    slope: Tensor  # [N, G * d]: the sum of each stage's input less its codeword
    is_usable: Tensor  # [N]: neither masked nor infinite in length


class Summary(NamedTuple):
    ends: Tensor  # [N]: how many of the rows up to each are usable
    loss: Tensor  # the weighted mean of the squared errors
    rate: Tensor  # what turns the slope into the rows' gradient


def quantize(
    rows: Tensor, codebooks: Tensor, mask: Tensor | None, is_cosine: bool, keeps_inputs: bool
) -> Stages:
    quantized, indices, clusters, errors, inputs, slope, is_usable = (
        torch.ops.torchpq._quantize_stages(
            as_floats("x", rows),
            codebooks,
            mask,
            is_cosine,
            codebooks.size(0) if keeps_inputs else 1,
        )
    )
    return Stages(quantized, indices, clusters, errors, inputs, slope, is_usable)


def summarize(done: Stages, dim: int, commitment: float, pulls_codewords: bool) -> Summary:
    weight = commitment + float(pulls_codewords)
    ends, loss, rate = torch.ops.torchpq._summarize_stages(done.errors, done.is_usable, dim, weight)
    return Summary(ends, loss, rate * (commitment / weight) if pulls_codewords else rate)


def as_seen(rows: Tensor, groups: int, is_cosine: bool) -> Tensor:
    """What a stage compares with its codewords."""
    return unit(rows.unflatten(1, [groups, -1])).flatten(1) if is_cosine else rows


def usable_rows(rows: Tensor, is_usable: Tensor) -> Tensor:
    return torch.where(is_usable.unsqueeze(-1), rows.float(), 0.0)


@torch.jit.script_if_tracing
def output_and_loss(
    rows: Tensor,
    codebooks: Tensor,
    mask: Tensor | None,
    stages: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor],
    summary: tuple[Tensor, Tensor, Tensor],
    is_cosine: bool,
    commitment: float,
) -> tuple[Tensor, Tensor]:
    """Both are differentiable: the output, in the dtype of ``rows``, straight through."""
    done = Stages(*stages)  # a trace drops the names
    _, loss, rate = summary
    quantized = done.quantized.to(rows.dtype)
    if not is_tracked([rows, codebooks]):
        return quantized, loss
    if not torch.jit.is_scripting():  # noqa: SIM102  (a script skips only a branch of its own)
        if not (is_cosine or codebooks.requires_grad) and is_ordinary():
            return _Committing.apply(rows, [quantized, loss], mask, done, rate)
    count = done.is_usable.sum().clamp_min(1) * (codebooks.size(0) * rows.size(1))
    again = _squared_errors(rows, codebooks, done, is_cosine, commitment) / count
    through = rows - rows.detach()
    if mask is not None:
        through = torch.where(mask.unsqueeze(-1), through, 0.0)
    return quantized + through, loss + (again - again.detach())


def _squared_errors(
    rows: Tensor, codebooks: Tensor, done: Stages, is_cosine: bool, commitment: float
) -> Tensor:
    """The sum that the loss is a mean of, again in plain PyTorch."""
    left, groups = usable_rows(rows, done.is_usable), codebooks.size(1)
    total = left.new_zeros(())
    for stage, labels in enumerate(done.indices.clamp_min(0).split(groups, 1)):
        seen = as_seen(left, groups, is_cosine)
        codewords = usable_rows(looked_up(codebooks[stage], labels), done.is_usable)
        total = total + commitment * (seen - codewords.detach()).square().sum()
        if is_tracked([codebooks]):
            total = total + (codewords - seen.detach()).square().sum()
        left = left - codewords.detach()
    return total


class _Committing(torch.autograd.Function):
    """Gives the output and the loss their gradients. Bare tensors would come back as views.

    Under l2 the loss is a quadratic in each row, whose slope the op has summed already.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        results: list[Tensor],
        mask: Tensor | None,
        done: Stages,
        rate: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows, mask, done.slope, done.is_usable, rate)
        ctx.stages, ctx.is_masked = done.errors.size(0), mask is not None
        return tuple(results)

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, of_loss: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if of_loss is None and not ctx.is_masked:  # then the rows may have been written to
            return gradient, None, None, None, None
        rows, mask, slope, is_usable, rate = ctx.saved_tensors
        if gradient is not None and mask is not None:
            gradient = gradient.where(mask[:, None], 0.0)
        if of_loss is not None:
            if torch.is_grad_enabled():
                slope = slope + ctx.stages * usable_rows(rows - rows.detach(), is_usable)
            rate = of_loss * rate
            gradient = slope * rate if gradient is None else gradient.addcmul(slope, rate)
        return gradient, None, None, None, None
