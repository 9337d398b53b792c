"""Index arithmetic on lists, which are spans of rows, and on sets of ids."""

import torch
from torch import Tensor


def packed_starts(sizes: Tensor) -> Tensor:
    """Where lists of ``sizes`` start when each follows the one before."""
    return sizes.cumsum(0) - sizes


def span_rows(starts: Tensor, sizes: Tensor, total: int) -> Tensor:
    """The rows of each span in turn. Knowing ``total``, the sum of sizes, saves a wait on a GPU."""
    shifts = (starts - packed_starts(sizes)).repeat_interleave(sizes, output_size=total)
    return shifts.add_(torch.arange(total, device=starts.device))


def list_sizes(sorted_lists: Tensor, nlist: int) -> Tensor:
    """How often each list is named. Unlike ``bincount``, it does not wait on a GPU."""
    edges = torch.arange(nlist + 1, dtype=sorted_lists.dtype, device=sorted_lists.device)
    return torch.searchsorted(sorted_lists, edges).diff()


def lists_of(rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The list that holds each of ``rows``; some list for row -1."""
    sorted_ends, lists = ends.masked_fill(ends == starts, 0).sort()
    return lists[torch.searchsorted(sorted_ends, rows.contiguous(), right=True)]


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


def may_be_among(values: Tensor, members: Tensor) -> Tensor:
    """True for each of ``values`` that is among the 1-D ``members``, and for a few others."""
    table = torch.zeros(1 << 20, dtype=torch.bool, device=members.device)
    return table.index_fill_(0, _slots(members), 1).take(_slots(values))
