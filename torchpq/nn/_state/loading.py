"""Builds a module from its state dict alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._state.format import StateError, StateReader
from torchpq.nn._state.module import KINDS


def _where_to_look(state: Mapping[Any, Any]) -> str:
    """A hint for the state of a whole model, and for a checkpoint that holds a state."""
    keys = [key for key in map(str, state) if key.endswith("format_version")]
    if prefixes := [key.removesuffix("format_version") for key in keys]:
        return f"; pass one of {prefixes} as prefix"
    for key, value in state.items():
        if isinstance(value, Mapping) and _where_to_look(value):
            return f"; pass state[{key!r}]"
    return ""


def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> torch.nn.Module:
    """The module that ``state`` was taken from, on the device of its tensors.

    ``prefix``, such as ``"memory."``, picks a module out of the state of a larger model. The
    rows of a memory-mapped index stay in their file until it is first changed or saved.
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a state dict, got {type(state).__name__}; pass module.state_dict(), or "
            "torch.load(path, weights_only=True)"
        )
    if prefix + "format_version" not in state:
        missing = f"this is no torchpq state: {prefix}format_version is missing"
        raise StateError(missing + _where_to_look(state))
    reader = StateReader(state, prefix)
    if (name := reader.kind()) not in KINDS:
        raise StateError(f"this torchpq has no module of the state's kind, {name!r}")
    # Nothing is allocated until the settings have been checked against the tensors.
    with torch.device("meta"):
        kind = KINDS[name]
        module = kind(**{key: reader.setting(key, how) for key, how in kind._SETTINGS.items()})
    reader.implied = module._implied_by(reader)
    own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    for key, like in module._learned().items():
        own[key] = reader.like(key, like).detach().clone(memory_format=torch.contiguous_format)
    module.load_state_dict(own, assign=True)
    return module
