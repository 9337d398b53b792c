"""What a pickle holds: PyTorch's attributes and the user's as they are, which keeps ties and hooks,
and in place of torchpq's own a versioned state. docs/format.md describes it.

No tensor is read while unpickling, as torch's legacy format fills them only afterwards.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchpq.nn._state.format import VERSION, check_version

if TYPE_CHECKING:
    from torchpq.nn._state.module import Module

_KEY = "_torchpq_state"
_OF_PYTORCH = vars(nn.Module()).keys()
# The pickles of format version 1 name each class by its file.
_FILES = "hamming_index ivfpq_index pq_index pq_embedding product_quantizer shortlist_linear"
sys.modules.update({f"torchpq.nn._{name}": sys.modules["torchpq.nn"] for name in _FILES.split()})


class _Copied(dict[str, Any]):
    """Spares ``deepcopy`` a second copy of the rows."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _blank(kind: type["Module"], settings: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return kind(**settings)


def packed(module: "Module", attributes: dict[str, Any]) -> dict[str, Any]:
    blank = _blank(module._KIND, module._settings())
    state = _Copied(format_version=VERSION, settings=module._settings(), fitted=module._fitted)
    children = dict(attributes["_modules"])
    if "_storage" in blank._modules:
        state["rows"] = children.pop("_storage").packed(spare_row=True)
    own = vars(blank).keys() - _OF_PYTORCH
    others = {name: value for name, value in attributes.items() if name not in own}
    return others | {"_modules": children, _KEY: state}


def unpacked(kind: type["Module"], attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(attributes)
    state = attributes.pop(_KEY, None) or _take_bare_state(kind, attributes)
    check_version(state["format_version"])
    blank = _blank(kind, state["settings"])
    blank._fitted = state["fitted"]
    if "rows" in state:
        blank._adopt(state["rows"])
    absent = {name: None for name, buffer in blank._buffers.items() if buffer is None}
    return (
        vars(blank)
        | attributes
        | {"_buffers": absent | attributes["_buffers"]}
        | {"_modules": blank._modules | attributes["_modules"]}
    )


def _take_bare_state(kind: type["Module"], attributes: dict[str, Any]) -> dict[str, Any]:
    """From a module's bare ``__dict__``, which is what the first release pickled."""
    settings = {name: attributes.pop(name) for name in kind._SETTINGS if name in attributes}
    state = {"format_version": 1, "settings": settings, "fitted": attributes.pop("_fitted")}
    if "_list_limits" in attributes["_buffers"]:
        buffers = attributes["_buffers"] = dict(attributes["_buffers"])
        keys = "codes", "ids", "vectors", "list_starts", "list_ends", "list_limits", "extent"
        rows = {key: buffers.pop("_" + key) for key in keys}
        state["rows"] = rows | {
            "largest_id": attributes["_largest_id"],
            "count": attributes["ntotal"],
            "is_shared": attributes["_is_shared"],
        }
        attributes["_non_persistent_buffers_set"] &= set(buffers)
        for name in ("ntotal", "_largest_id", "_reserve", "_is_shared", "_metric", "_op_metric"):
            attributes.pop(name, None)
    return state
