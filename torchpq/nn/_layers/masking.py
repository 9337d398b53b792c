"""The ``mask`` of a quantizer."""

import torch
from torch import Tensor

from torchpq._arguments import as_tensor, check_device


def checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    """``mask`` as ``[..., 1]``, for ``x`` with its channels last."""
    if not torch.jit.is_scripting() and not isinstance(mask, Tensor):
        mask = as_tensor("mask", mask).to(x.device)
    if not torch.jit.is_tracing():  # a trace would warn about each size that is compared
        check_device("mask", mask, x.device)
        if mask.dtype != torch.bool:
            raise TypeError("mask must be bool, and true for the rows to keep; pass mask.bool()")
        if list(mask.shape) != list(x.shape[:-1]):
            raise ValueError(
                f"mask must have the shape of x without its channels, {list(x.shape[:-1])}, got "
                f"{list(mask.shape)}"
            )
    return mask.unsqueeze(-1)
