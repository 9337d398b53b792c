"""The ops on an index's storage, which csrc/kernels/storage.h describes. Two write in place, and
none takes a batch, so they have fake kernels but no vmap rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpq import _library  # noqa: F401  (defines the ops)
from torchpq._ops.layouts import FakeCall, Layout

_rules = torch.library.Library("torchpq", "FRAGMENT")


def _declare(name: str, outputs: Callable[[FakeCall], Any], **inputs: str) -> None:
    op = getattr(torch.ops.torchpq, name).default
    names = [argument.name for argument in op._schema.arguments]

    def fake_kernel(*args: Any) -> Any:
        arguments = dict(zip(names, args, strict=True))
        call = FakeCall(name, arguments)
        for key, text in inputs.items():
            if arguments[key] is not None:
                call.take(key, arguments[key], Layout(text))
        return outputs(call)

    torch.library.register_fake(op, fake_kernel, lib=_rules)
    _rules.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _like(call: FakeCall, name: str) -> Tensor:
    return call.first.new_empty(call.sizes[name].shape, dtype=torch.int64)


def _counts(call: FakeCall, *shape: int) -> Tensor:
    return call.first.new_empty(shape, dtype=torch.int64)


MAP = {"id_map": "integer [S]", "held": "integer [N]"}
ROWS, BOUND = "integer [R]", "integer [L]"

_declare("_map_ids", lambda _: None, **MAP)
_declare("_find_ids", lambda it: (_like(it, "ids"), _counts(it, 2)), ids="integer [...]", **MAP)
_declare("_lists_of", lambda it: _like(it, "rows"), rows="integer [...]", starts=BOUND, ends=BOUND)
_declare("_sort_few", lambda it: (it.first.new_empty(it.first.shape), _like(it, "keys")), keys=ROWS)
_declare(
    "_place_rows",
    lambda it: (_like(it, "lists"), _like(it, "ends"), _counts(it)),
    lists="int32 [R]",
    order=ROWS,
    ends=BOUND,
    limits=BOUND,
)
_declare(
    "_vacate_rows",
    lambda it: (_like(it, "rows"), _like(it, "rows"), _like(it, "ends")),
    rows=ROWS,
    lists=ROWS,
    starts=BOUND,
    ends=BOUND,
)
_declare("_write_rows", lambda _: None, rows=ROWS, **MAP)
