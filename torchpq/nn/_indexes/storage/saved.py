"""The rows of an index in a state dict."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._indexes.storage.columns import blank
from torchpq.nn._indexes.storage.lists import Storage
from torchpq.nn._indexes.storage.spans import list_sizes, lists_of, packed_starts
from torchpq.nn._state.format import StateError, StateReader


def read_rows(
    state: StateReader, like: Storage, has_lists: bool, device: torch.device, may_borrow: bool
) -> dict[str, Any]:
    """Checks the rows of ``state``, and returns them for ``Storage.adopt``."""
    count, largest = len(state.tensor("ids", torch.int64, [None])), state.integer("largest_id", -1)
    rows = {}
    for name, own in like.columns().items():
        saved = state.tensor(name, own.dtype, [count, *own.shape[1:]]).detach()
        if saved.dtype != own.dtype:  # bfloat16 rounds the largest float16 up, out of its range
            saved = saved.to(own.dtype).clamp(
                torch.finfo(own.dtype).min, torch.finfo(own.dtype).max
            )
        rows[name] = saved
    given = [x for name, x in rows.items() if name not in state.implied]
    if not (may_borrow and count > 0 and device.type == "cpu" and _are_mapped(given)):
        for name, saved in rows.items():
            rows[name] = blank(name, saved[:0].to(device), count + 1)
            rows[name][:count] = saved
    _check_ids(rows["ids"][:count], largest)
    starts, ends = torch.tensor([[0], [count]], device="cpu")
    if has_lists:
        starts = state.tensor("list_starts", torch.int64, like.starts.shape)
        ends = state.tensor("list_ends", torch.int64, like.ends.shape)
        _check_lists(starts.cpu(), ends.cpu(), count)
    lists = {"list_starts": starts.to(device, copy=True), "list_ends": ends.to(device, copy=True)}
    return rows | lists | {"largest_id": largest, "count": count}


def joined_rows(parts: list[tuple[dict[str, Tensor], slice]]) -> dict[str, Tensor]:
    """The columns and lists of one state that holds some of the rows of each of several."""
    first = parts[0][0]
    names = first.keys() - {"list_starts", "list_ends"}
    rows = {name: torch.cat([part[name][taken] for part, taken in parts]) for name in names}
    if "list_starts" not in first:
        return rows
    lists = [
        lists_of(torch.arange(len(part["ids"]))[taken], part["list_starts"], part["list_ends"])
        for part, taken in parts
    ]
    in_order, order = torch.cat(lists).sort(stable=True)
    sizes = list_sizes(in_order, len(first["list_starts"]))
    bounds = {"list_starts": packed_starts(sizes), "list_ends": sizes.cumsum(0)}
    return {name: x[order] for name, x in rows.items()} | bounds


def _are_mapped(tensors: list[Tensor]) -> bool:
    """Whether all lie in mapped files, which no tensor says of itself."""
    maps = [
        line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()
    ]
    files = [
        range(*(int(end, 16) for end in entry[0].split("-"))) for entry in maps if entry[4] != "0"
    ]
    return all(
        x.is_cpu and x.is_contiguous() and any(x.data_ptr() in file for file in files)
        for x in tensors
    )


def _check_lists(starts: Tensor, ends: Tensor, count: int) -> None:
    if bool(((starts < 0) | (ends < starts) | (ends > count)).any()):
        raise StateError(f"list_starts and list_ends must be ordered pairs within 0 to {count}")
    used = ends > starts
    edges = torch.cat([starts[used].sort().values, starts.new_tensor([count])])
    if not torch.equal(edges, torch.cat([ends.new_zeros(1), ends[used].sort().values])):
        raise StateError(f"list_starts and list_ends must cover each of the {count} rows once")


def _check_ids(ids: Tensor, largest: int) -> None:
    in_range = len(ids) == 0 or (int(ids.min()) >= 0 and int(ids.max()) <= largest)
    if in_range and largest < 8 * len(ids):  # a table is faster than a sort, and smaller
        table = torch.zeros(largest + 1, dtype=torch.bool, device=ids.device)
        distinct = int(table.index_fill_(0, ids, True).count_nonzero())
    else:
        distinct = len(ids.unique())
    if not in_range or distinct != len(ids):
        raise StateError(f"ids must be distinct, and from 0 to largest_id, which is {largest}")
