"""Index arithmetic on lists, which are spans of rows."""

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
