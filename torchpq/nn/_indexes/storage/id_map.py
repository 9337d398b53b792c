"""The hash table from ids to rows. csrc/kernels/storage.h describes it; an empty tensor is none."""

import torch
from torch import Tensor

from torchpq._ops import storage  # noqa: F401  (declares the ops)


def map_of(held: Tensor) -> Tensor:
    """Its size follows the rows, in use or not, as the time to build it does."""
    dtype = torch.int32 if held.numel() <= 2147483647 else torch.int64
    id_map = held.new_full([held.numel() * 7 // 4 + 16], -1, dtype=dtype)
    torch.ops.torchpq._map_ids(id_map, held)
    return id_map


def usable_slots(id_map: Tensor) -> int:
    """Probes grow long once more have been taken. An erased slot does not count as given back."""
    return id_map.numel() * 3 // 4


def stamp_of(held: Tensor) -> int:
    """Changes when PyTorch's tools overwrite or swap the ids, as they do with any buffer."""
    if not torch.jit.is_scripting():
        return hash((id(held), 0 if held.is_inference() else held._version))
    return 0


def found_by_sorting(ids: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """What ``_find_ids`` returns, for a recording, which can neither build a map nor keep one."""
    ordered, rows = held.sort()
    places = torch.searchsorted(ordered, ids.contiguous())
    places = places.masked_fill(places == ordered.size(0), 0)  # clamp would refuse a traced size
    is_missing, is_padding = (ordered[places] != ids) | (ids < 0), ids == -1
    misses = torch.stack([is_padding.sum(), (is_missing & ~is_padding).sum()])
    return rows[places].masked_fill(is_missing, -1), misses
