"""Builds a module from its state dict alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpq.nn._format import StateError, StateReader
from torchpq.nn._hamming_index import HammingIndex
from torchpq.nn._ivfpq_index import IVFPQIndex
from torchpq.nn._module import Module
from torchpq.nn._pq_embedding import PQEmbedding
from torchpq.nn._pq_index import PQIndex
from torchpq.nn._product_quantizer import ProductQuantizer
from torchpq.nn._shortlist_linear import ShortlistLinear

_KINDS: dict[str, type[Module]] = {
    kind.__name__: kind
    for kind in (HammingIndex, IVFPQIndex, PQEmbedding, PQIndex, ProductQuantizer, ShortlistLinear)
}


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

    ``prefix``, such as ``"memory."``, picks a module out of the state of a larger model.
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
    if (name := reader.kind()) not in _KINDS:
        raise StateError(f"this torchpq has no module of the state's kind, {name!r}")
    # Nothing is allocated until the settings have been checked against the tensors.
    with torch.device("meta"):
        kind = _KINDS[name]
        module = kind(**{setting: reader.setting(setting) for setting in kind._setting_names()})
    own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    for key in module._learned():
        if isinstance(own.get(key), Tensor):  # anything else is refused by name below
            own[key] = own[key].detach().clone(memory_format=torch.contiguous_format)
    module.load_state_dict(own, assign=True)
    return module
