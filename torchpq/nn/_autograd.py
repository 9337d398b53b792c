"""Chooses how a result gets its gradient.

Ordinary eager training takes a fused backward op. Everything else (scripts, compiled graphs,
forward mode, ``torch.func``, gradients of gradients) differentiates the same work in plain PyTorch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchpq._ops import gradients  # noqa: F401  (declares the ops)


def is_tracked(tensors: list[Tensor]) -> bool:
    """Whether what is computed from ``tensors`` may be differentiated, backward or forward."""
    # No tensor says that it has a tangent, and unpack_dual does not work under vmap.
    if not torch.jit.is_scripting() and forward_ad._current_level >= 0:
        return True
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_ordinary() -> bool:
    """Whether this is eager mode with no transform but autograd. A script must not call it."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def is_first_order(upstream: Tensor) -> bool:
    """In a backward: whether its result is neither differentiated nor mapped."""
    is_mapped = torch._C._functorch.is_legacy_batchedtensor(upstream)
    return not (torch.is_grad_enabled() or is_mapped) and is_ordinary()


def gradients_of(
    plain: Callable[..., Tensor], sources: Sequence[Tensor | None], upstream: Tensor
) -> list[Tensor | None]:
    """A backward by way of ``plain(*sources)``, which repeats the forward in PyTorch."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or the gradient would go on from one source to another that it was made from.
        aliases = [x if x is None else x.view_as(x) for x in sources]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        found = [*torch.autograd.grad(plain(*aliases), wanted, upstream, create_graph=keeps_graph)]
    return [found.pop(0) if x is not None and x.requires_grad else None for x in aliases]
