"""Turns an ``allow`` that all queries share into a mask over the rows, without waiting for a GPU.

A mask may be true for rows that are not in use, as no search reads those.
"""

import torch
from torch import Tensor

from torchpq.nn._indexes.ids import hashed, is_among


def _table(size: int, places: Tensor) -> Tensor:
    return torch.zeros(size, dtype=torch.bool, device=places.device).index_fill_(0, places, 1)


def allowed_rows(allow: Tensor, held: Tensor, id_bound: int, id_map: Tensor | None) -> Tensor:
    """``held`` are the rows' ids. ``id_bound`` exceeds them all if they are dense, or is 0."""
    if allow.dtype == torch.bool:
        # In a trace the size is a tensor on the CPU, which clamp would refuse.
        places = held.masked_fill(held >= allow.size(0), -1)
        return torch.nn.functional.pad(allow, (0, 1)).take(places)
    # Below, whatever is not held lands on a table's last entry.
    if id_map is not None and (id_bound == 0 or 16 * allow.numel() < held.numel()):
        return _table(held.numel() + 1, torch.ops.torchpq._find_ids(allow, held, id_map)[0])[:-1]
    if id_bound > 0:
        return _table(id_bound + 1, allow.clamp(-1, id_bound)).take(held)
    if held.is_cpu and not torch.compiler.is_compiling():  # on a GPU, nonzero would wait
        is_likely = _table(1 << 20, hashed(allow)).take(hashed(held))
        rows = is_likely.nonzero().flatten()
        return is_likely.index_copy_(0, rows, is_among(held.take(rows), allow))
    return is_among(held, allow)
