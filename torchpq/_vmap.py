"""``torch.vmap`` rules. The ops take leading dimensions already, so a mapped one joins those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# For each op, the number of its own dimensions in each of the first arguments, which are the ones
# that take leading dimensions.
OWN_DIMS = {
    "pq_encode": (1,),
    "pq_decode": (1,),
    "pack_codes": (1,),
    "unpack_codes": (1,),
    "adc_table": (1,),
    "adc_scan": (3, 2),
    "pq_search": (1,),
    "ivfpq_search": (1, 1),
    "knn": (1,),
    "l2norm": (1,),
    "argmax": (1,),
    "lsh_encode": (1,),
    "hamming_topk": (1,),
    "_probe_and_search": (1,),
}


def _one_by_one(op: Callable[..., Any], size: int, in_dims: tuple, args: tuple) -> Any:
    """For a mapped codebook, corpus or mask, which makes each item a problem of its own."""
    pairs = list(zip(args, in_dims, strict=True))
    results = [
        op(*(arg if dim is None else arg.select(dim, item) for arg, dim in pairs))
        for item in range(size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def vmap_rule(name: str) -> Callable[..., tuple[Any, Any]]:
    op, own_dims = getattr(torch.ops.torchpq, name), OWN_DIMS[name]
    count = len(own_dims)

    def at_once(size: int, in_dims: tuple, args: tuple) -> Any:
        mapped = [
            arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)
            for arg, dim in zip(args[:count], in_dims, strict=False)
        ]
        # Broadcasting aligns on the right, so shorter arguments are padded behind the mapped one.
        leading = [arg.dim() - own for arg, own in zip(mapped, own_dims, strict=True)]
        padded = [
            arg[(slice(None), *[None] * (max(leading) - dims))]
            for arg, dims in zip(mapped, leading, strict=True)
        ]
        return op(*padded, *args[count:])

    def rule(info: Any, in_dims: tuple, *args: Any) -> tuple[Any, Any]:
        # An item too small for the op must raise, not borrow the mapped dimension.
        fits = all(
            arg.dim() - (dim is not None) >= own
            for arg, dim, own in zip(args, in_dims, own_dims, strict=False)
        )
        if fits and all(dim is None for dim in in_dims[count:]):
            result = at_once(info.batch_size, in_dims, args)
        else:
            result = _one_by_one(op, info.batch_size, in_dims, args)
        return result, 0 if isinstance(result, Tensor) else (0,) * len(result)

    return rule
