"""The vmap rule of every op, from its layouts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from torchpq._ops.layouts import Layout


def vmap_rule(
    op: Callable[..., Any], layouts: list[Layout | None], info: Any, in_dims: tuple, *args: Any
) -> tuple[Any, Any]:
    """A mapped dimension joins the leading ones, if every mapped argument takes those."""
    given, nesting = tree_flatten(args)
    dims = tree_leaves(in_dims)
    own = [layout for layout, arg in zip(layouts, args, strict=False) for _ in tree_leaves(arg)]
    mapped, spare, may_be_shared = list(given), {}, set()
    for at, (layout, arg, dim) in enumerate(zip(own, given, dims, strict=True)):
        if layout is None or not layout.leading or arg is None:
            continue
        if layout.may_be_shared and arg.dim() - (dim is not None) == len(layout.sizes):
            if dim is None:
                continue
            may_be_shared.add(at)
        mapped[at] = arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        spare[at] = mapped[at].dim() - len(layout.sizes)
    # An item too small for the op must raise, not borrow the mapped dimension.
    if min(spare.values(), default=0) < 1 or any(
        dim is not None and at not in spare for at, dim in enumerate(dims)
    ):
        pairs = list(zip(given, dims, strict=True))
        items = (
            [arg if dim is None else arg.select(dim, item) for arg, dim in pairs]
            for item in range(info.batch_size)
        )
        results = [op(*tree_unflatten(item, nesting)) for item in items]
        return tree_map(lambda *parts: torch.stack(parts), *results), 0
    # Broadcasting aligns on the right, so shorter arguments are padded behind the mapped one.
    most = max(spare.values())
    for at, count in spare.items():
        mapped[at] = mapped[at][(slice(None), *[None] * (most - count))]
    for at in may_be_shared:  # by the queries of one item only
        mapped[at] = mapped[at].expand(*mapped[0].shape[:most], *mapped[at].shape[most:])
    return op(*tree_unflatten(mapped, nesting)), 0
