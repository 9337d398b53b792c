"""Ops on each row by itself."""

import torch
from torch import Tensor

from torchpq._ops.declaration import declare


@declare("l2norm", "real [...]", x="real [..., W]")
def l2norm(x: Tensor, squared: bool = False) -> Tensor:
    """The length of each row of ``x [..., D]``, in float32 (float64 for float64 input).

    It neither overflows nor underflows where the result fits. ``squared`` gives the sum of squares.
    """
    return torch.ops.torchpq.l2norm(x, squared)


declare("_normalize", "float32 [..., W]", x="float [..., W]")
declare("_rotate", "float32 [..., C]", rotation="float [C, D]", x="float [..., D]")


@declare("argmax", "int64 [...]", x="real [..., D]")
def argmax(x: Tensor) -> Tensor:
    """``torch.argmax(x, -1)``, NaN and ties included."""
    return torch.ops.torchpq.argmax(x)


@declare("lsh_encode", "uint8 [..., ceil(W / 8)]", x="float [..., W]")
def lsh_encode(x: Tensor) -> Tensor:
    """The sign bits of ``x [..., D]`` as uint8: ``numpy.packbits(x > 0, axis=-1)``."""
    return torch.ops.torchpq.lsh_encode(x)
