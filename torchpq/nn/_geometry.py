"""Vector arithmetic in float32 whose result does not depend on autocast or TF32.

An op gives the values. Where a gradient may be wanted, plain PyTorch repeats the work and lends
one. Those functions stay scripts inside a trace, which would otherwise freeze that choice.
"""

import torch
from torch import Tensor

from torchpq.nn._autograd import is_tracked


@torch.jit.script_if_tracing
def unit(x: Tensor) -> Tensor:
    """Rows of length 1. A zero row stays zero, and takes no gradient."""
    result = torch.ops.torchpq._normalize(x.detach())
    if not is_tracked([x]):
        return result
    is_zero = (x == 0).all(-1, keepdim=True)
    scaled = x.float().masked_fill(is_zero, 1.0)
    # Scaling first keeps the squares in range and leaves the gradient as it is.
    scaled = scaled / scaled.detach().abs().amax(-1, keepdim=True)
    again = (scaled * scaled.square().sum(-1, keepdim=True).rsqrt()).masked_fill(is_zero, 0.0)
    return result + (again - again.detach())


@torch.jit.script_if_tracing
def rotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    """``x @ rotation.T``."""
    if rotation is None:
        return x
    result = torch.ops.torchpq._rotate(x.detach().float(), rotation.detach().float())
    if not is_tracked([x, rotation]):
        return result
    again = (x.double() @ rotation.double().t()).float()  # autocast and TF32 leave float64 alone
    return result + (again - again.detach())


def unrotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    return x if rotation is None else rotated(x, rotation.t())


def left_out(x: Tensor, rotation: Tensor | None) -> Tensor:
    """The part of ``x`` that a rotation into fewer dimensions loses."""
    return x - unrotated(rotated(x, rotation), rotation)
