"""The rows of an index in a state dict."""

from typing import Any

import torch
from torch import Tensor

from torchpq.nn._indexes.storage.lists import Storage
from torchpq.nn._state.format import StateError, StateReader


def read_rows(
    state: StateReader, like: Storage, has_lists: bool, device: torch.device
) -> dict[str, Any]:
    """Checks the rows of ``state``, and returns them for ``Storage.adopt``."""
    count, largest = len(state.tensor("ids", torch.int64, [None])), state.integer("largest_id", -1)
    rows = {
        name: state.tensor(name, column.dtype, [count, *column.shape[1:]]).to(device)
        for name, column in like.columns().items()
    }
    _check_ids(rows["ids"], largest)
    starts, ends = torch.tensor([[0], [count]], device="cpu")
    if has_lists:
        starts = state.tensor("list_starts", torch.int64, like.starts.shape)
        ends = state.tensor("list_ends", torch.int64, like.ends.shape)
        _check_lists(starts.cpu(), ends.cpu(), count)
    lists = {"list_starts": starts.to(device, copy=True), "list_ends": ends.to(device, copy=True)}
    return rows | lists | {"largest_id": largest, "count": count}


def _check_lists(starts: Tensor, ends: Tensor, count: int) -> None:
    if bool(((starts < 0) | (ends < starts) | (ends > count)).any()):
        raise StateError(f"list_starts and list_ends must be ordered pairs within 0 to {count}")
    used = ends > starts
    edges = torch.cat([starts[used].sort().values, starts.new_tensor([count])])
    if not torch.equal(edges, torch.cat([ends.new_zeros(1), ends[used].sort().values])):
        raise StateError(f"list_starts and list_ends must cover each of the {count} rows once")


def _check_ids(ids: Tensor, largest: int) -> None:
    ids = ids.sort().values
    if bool(((ids < 0) | (ids > largest)).any() | (ids[1:] == ids[:-1]).any()):
        raise StateError(f"ids must be distinct, and from 0 to largest_id, which is {largest}")
