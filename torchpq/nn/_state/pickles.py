"""What a pickle holds: PyTorch's attributes and the user's as they are, which keeps ties and hooks,
and in place of torchpq's own a versioned state. docs/format.md describes it.

No tensor is read while unpickling, as torch's legacy format fills them only afterwards.
"""

import copy
import sys
import warnings
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchpq.nn._state.format import VERSION, check_version

if TYPE_CHECKING:
    from torchpq.nn._state.module import Module

_KEY = "_torchpq_state"
_OF_PYTORCH = vars(nn.Module()).keys()
# The first release's pickles name each of its classes by a file.
_FILES = {
    "HammingIndex": "_hamming_index",
    "IVFPQIndex": "_ivfpq_index",
    "PQEmbedding": "_pq_embedding",
    "PQIndex": "_pq_index",
    "ProductQuantizer": "_product_quantizer",
    "ShortlistLinear": "_shortlist_linear",
}


def open_released(kind: type) -> None:
    """Under ``weights_only`` too, where naming the class no longer allows its old path."""
    if file := _FILES.get(kind.__name__):
        sys.modules[f"torchpq.nn.{file}"] = sys.modules["torchpq.nn"]
        torch.serialization.add_safe_globals([(kind, f"torchpq.nn.{file}.{kind.__name__}")])


class _Rows:
    """A pickle gets them packed. ``deepcopy`` keeps their layout, for tools that pair buffers."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.storage, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.storage.packed(spare_row=True).items())


def _blank(kind: type["Module"], settings: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return kind(**settings)


def packed(module: "Module", attributes: dict[str, Any]) -> dict[str, Any]:
    settings, children = module._settings(), dict(attributes["_modules"])
    state = {"format_version": VERSION, "settings": settings, "fitted": module._fitted}
    own = vars(_blank(module._KIND, settings)).keys() - _OF_PYTORCH
    if "_storage" in own:
        state["rows"] = _Rows(children.pop("_storage"))
    others = {name: value for name, value in attributes.items() if name not in own}
    return others | {"_modules": children, _KEY: state}


def unpacked(kind: type["Module"], attributes: Any) -> Any:
    """The module's ``__dict__``. A state of a subclass's own making stays as it is."""
    if not isinstance(attributes, dict) or not attributes.keys() & {_KEY, "_fitted"}:
        return attributes
    attributes = dict(attributes)
    state = attributes.pop(_KEY, None) or _take_bare_state(kind, attributes)
    check_version(state["format_version"])
    blank = _blank(kind, state["settings"])
    blank._fitted = state["fitted"]
    if (rows := state.get("rows")) is not None:
        blank._adopt(rows.storage.packed(spare_row=True) if isinstance(rows, _Rows) else rows)
    blank.train(attributes["training"])
    if newer := blank._non_persistent_buffers_set - attributes["_buffers"].keys():
        attributes["_buffers"] = attributes["_buffers"] | dict.fromkeys(newer)
        attributes["_non_persistent_buffers_set"] = (
            attributes["_non_persistent_buffers_set"] | newer
        )
    return vars(blank) | attributes | {"_modules": blank._modules | attributes["_modules"]}


def _take_bare_state(kind: type["Module"], attributes: dict[str, Any]) -> dict[str, Any]:
    """From a module's bare ``__dict__``, which is what the first release pickled."""
    settings = {name: attributes.pop(name) for name in kind._SETTINGS if name in attributes}
    state = {"format_version": 1, "settings": settings, "fitted": attributes.pop("_fitted")}
    if "_list_limits" in attributes["_buffers"]:
        buffers = attributes["_buffers"] = dict(attributes["_buffers"])
        keys = "codes", "ids", "vectors", "list_starts", "list_ends", "list_limits", "extent"
        rows = {key: buffers.pop("_" + key) for key in keys}
        if settings["refine"] > 0:  # its vectors are neither centred nor scaled
            vectors = rows["vectors"]
            rows["vector_scales"] = vectors.new_ones(len(vectors), dtype=torch.float32)
            buffers["vector_center"] = vectors.new_zeros(settings["dim"], dtype=torch.float32)
        if getattr(rows["ids"], "_ddp_ignored", False):
            warnings.warn(
                "this index's buffers have new names; call exclude_index_buffers on its model "
                "again before wrapping that in DistributedDataParallel",
                stacklevel=1,
            )
        state["rows"] = rows | {
            "largest_id": attributes["_largest_id"],
            "count": attributes["ntotal"],
            "is_shared": attributes["_is_shared"],
        }
        attributes["_non_persistent_buffers_set"] &= set(buffers)
        for name in ("ntotal", "_largest_id", "_reserve", "_is_shared", "_metric", "_op_metric"):
            attributes.pop(name, None)
    return state
