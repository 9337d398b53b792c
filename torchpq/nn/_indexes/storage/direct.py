"""Appends a few rows in an eager call, where a transaction would cost more than the work.

It does what ``Storage.append`` does when nothing has to move, and undoes that itself.
"""

import torch
from torch import Tensor, nn

from torchpq.nn._indexes.storage.lists import Storage
from torchpq.nn._state.changes import is_in_transaction


def appended_directly(
    index: nn.Module, storage: Storage, lists: Tensor, values: dict[str, Tensor], largest_id: int
) -> bool:
    """False if it takes more than that, and nothing has been done."""
    storage.note_sharing()
    own, bounds, count = storage.__dict__, storage._buffers, lists.numel()
    if own["is_shared"] or is_in_transaction() or torch.is_inference_mode_enabled():
        return False
    id_map, map_room = own["id_map"], own["map_room"] - count
    if id_map.numel() > 0 and (map_room < 0 or not storage.has_map()):
        return False
    lists, order = lists.sort(stable=True) if count > 1 else (lists, None)
    rows, ends, overflows = torch.ops.torchpq._place_rows(
        lists, order, bounds["ends"], bounds["limits"]
    )
    if overflows:
        return False

    columns, entries = [], []
    for name, column in storage._modules.items():
        columns.append(column._buffers["rows"])  # type: ignore[union-attr]
        entries.append(values[name])
    held, ntotal = columns.pop(0), index.__dict__["ntotal"]
    before = bounds["ends"], bounds["extent"], own["largest_id"]
    extent = before[1].new_empty(ntotal + count, 0)  # type: ignore[union-attr]
    try:
        torch.ops.torchpq._write_rows(rows, held, columns, entries, id_map)
        bounds["ends"], bounds["extent"], own["largest_id"] = ends, extent, largest_id
        own["map_room"], index.__dict__["ntotal"] = map_room, ntotal + count
    except BaseException:
        torch.ops.torchpq._write_rows(rows, held, columns, [], id_map)
        bounds["ends"], bounds["extent"], own["largest_id"] = before
        index.__dict__["ntotal"] = ntotal
        raise
    return True
