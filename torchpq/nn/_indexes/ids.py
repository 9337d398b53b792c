"""Finds ids among those of an index's rows, where -1 marks a row that is not in use."""

import torch
from torch import Tensor


def is_among(values: Tensor, members: Tensor) -> Tensor:
    """Whether each of ``values [..., V]`` is among ``members [..., E]``. Unlike ``isin``, it takes
    leading dimensions and does not wait on a GPU."""
    # The padding gives every value a place to land, and is itself no member.
    members = torch.nn.functional.pad(members.sort().values, (0, 1), value=0.0)
    places = torch.searchsorted(members[..., :-1].contiguous(), values.contiguous())
    return (members.gather(-1, places) == values) & (places < members.size(-1) - 1)


def _slots(ids: Tensor) -> Tensor:
    """A multiplicative hash of 20 bits. Half the values are negative, and index from the end."""
    return (ids * 5700357409661599243).bitwise_right_shift_(44)


def holds(held: Tensor, ids: Tensor, largest: int, count: int) -> Tensor:
    """For each of ``held``, ``count`` ids up to ``largest``, whether it is among 1-D ``ids``."""
    # Tables are several times faster than a search, but have sizes that a compiler dislikes.
    is_eager = not torch.compiler.is_compiling()
    if is_eager and largest < 8 * count:
        table = torch.zeros(largest + 3, dtype=torch.bool, device=ids.device)
        table.index_fill_(0, ids.clamp_max(largest + 1).masked_fill(ids < 0, largest + 1), 1)
        return table.take(held)
    if is_eager and ids.is_cpu:  # on a GPU, nonzero would wait
        table = torch.zeros(1 << 20, dtype=torch.bool, device=ids.device)
        is_held = table.index_fill_(0, _slots(ids), 1).take(_slots(held))
        rows = is_held.nonzero().flatten()
        likely = held.take(rows)
        return is_held.index_copy_(0, rows, is_among(likely, ids) & (likely >= 0))
    return is_among(held, ids) & (held >= 0)


def rows_of(held: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """The row of each of ``ids``, or -1, given the ``rows`` that hold any."""
    nothing = rows.new_full([1], -1)
    found, order = torch.cat([held[rows], nothing]).sort()
    places = torch.searchsorted(found, ids.contiguous()).clamp_max(found.numel() - 1)
    return torch.cat([rows, nothing])[order[places]].masked_fill(found[places] != ids, -1)
