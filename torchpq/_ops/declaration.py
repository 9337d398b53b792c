"""Registers what the op library cannot through the stable ABI, from an op's layouts."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torchpq import _library  # noqa: F401  (defines the ops)
from torchpq._arguments import as_tensor, checked_int
from torchpq._ops.conditions import check_conditions
from torchpq._ops.layouts import FakeCall, Layout
from torchpq._ops.mapping import vmap_rule

Twin = TypeVar("Twin", bound=Callable[..., Any])
_rules = torch.library.Library("torchpq", "FRAGMENT")


def declare_unbatched(name: str, outputs: Callable[[FakeCall], Any], **inputs: str) -> None:
    """Gives an op its fake kernel, which is all for one that takes no batch or writes in place."""
    op = getattr(torch.ops.torchpq, name).default
    names = [argument.name for argument in op._schema.arguments]
    defaults = {it.name: it.default_value for it in op._schema.arguments if it.has_default_value()}
    layouts = {key: Layout(text) for key, text in inputs.items()}

    # The dispatcher passes arguments by position and leaves out trailing defaults.
    def fake_kernel(*args: Any) -> Any:
        arguments = dict(zip(names, args, strict=False))
        arguments |= {key: value for key, value in defaults.items() if key not in arguments}
        call = FakeCall(name, arguments)
        if "rotation" in layouts and arguments["rotation"] is None:  # what it would change stays
            after, before = layouts["rotation"].sizes
            call.aliases[before] = after
        for key, layout in layouts.items():
            if isinstance(given := arguments.get(key), Tensor):
                call.take(key, given, layout)
            elif given is not None:
                for at, item in enumerate(given):
                    call.take(f"{key}[{at}]", item, layout)
        if "tests" in arguments:
            check_conditions(call, arguments)
        return outputs(call)

    torch.library.register_fake(op, fake_kernel, lib=_rules)
    # Without this, outputs get a grad_fn that warns in backward.
    _rules.impl(name, torch.library.fallthrough_kernel, "Autograd")


def declare(name: str, *outputs: str, **inputs: str) -> Callable[[Twin], Twin]:
    """Gives an op its fake kernel and vmap rule. A public op's declaration decorates its twin."""

    def fake_outputs(call: FakeCall) -> Tensor | tuple[Tensor, ...]:
        results = tuple(call.output(Layout(text)) for text in outputs)
        return results if len(results) > 1 else results[0]

    declare_unbatched(name, fake_outputs, **inputs)
    op = getattr(torch.ops.torchpq, name).default
    layouts = {key: Layout(text) for key, text in inputs.items()}
    in_order = [layouts.get(argument.name) for argument in op._schema.arguments]
    torch.library.register_vmap(op, partial(vmap_rule, op, in_order), lib=_rules)
    return lambda twin: _taking_arrays(twin, op, layouts)


def _taking_arrays(twin: Twin, op: Callable[..., Any], layouts: dict[str, Layout]) -> Twin:
    """Looks at the arguments only once the dispatcher refuses them, to keep short calls fast."""

    @wraps(twin)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError:
            given = inspect.signature(twin).bind(*args, **kwargs).arguments
            for name, value in given.items():
                if type(value) is int and name not in layouts:
                    checked_int(name, value, -(2**63))
            tensors = {name: x for name, x in given.items() if name in layouts and x is not None}
            arrays = [name for name, x in tensors.items() if not isinstance(x, Tensor)]
            if not arrays:
                raise
        device = next((x.device for x in tensors.values() if isinstance(x, Tensor)), "cpu")
        return twin(**given | {name: as_tensor(name, given[name]).to(device) for name in arrays})

    call.__prepare_scriptable__ = lambda: twin  # type: ignore[attr-defined]
    return cast(Twin, call)
