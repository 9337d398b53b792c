"""The ops on an index's storage, which csrc/kernels/storage.h describes."""

import torch
from torch import Tensor

from torchpq._ops.declaration import declare_unbatched
from torchpq._ops.layouts import FakeCall


def _like(call: FakeCall, name: str) -> Tensor:
    return call.first.new_empty(call.sizes[name].shape, dtype=torch.int64)


def _counts(call: FakeCall, *shape: int) -> Tensor:
    return call.first.new_empty(shape, dtype=torch.int64)


MAP = {"id_map": "integer [S]", "held": "integer [N]"}
ROWS, BOUND = "integer [R]", "integer [L]"

declare_unbatched("_map_ids", lambda _: None, **MAP)
declare_unbatched(
    "_find_ids", lambda it: (_like(it, "ids"), _counts(it, 2)), ids="integer [...]", **MAP
)
declare_unbatched(
    "_lists_of", lambda it: _like(it, "rows"), rows="integer [...]", starts=BOUND, ends=BOUND
)
declare_unbatched(
    "_sort_few", lambda it: (it.first.new_empty(it.first.shape), _like(it, "keys")), keys=ROWS
)
declare_unbatched(
    "_place_rows",
    lambda it: (_like(it, "lists"), _like(it, "ends"), _counts(it)),
    lists="int32 [R]",
    order=ROWS,
    ends=BOUND,
    limits=BOUND,
)
declare_unbatched(
    "_vacate_rows",
    lambda it: (_like(it, "rows"), _like(it, "rows"), _like(it, "ends")),
    rows=ROWS,
    lists=ROWS,
    starts=BOUND,
    ends=BOUND,
)
declare_unbatched("_write_rows", lambda _: None, rows=ROWS, **MAP)
