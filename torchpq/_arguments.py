"""Turns what users bring, tensors or NumPy arrays on any device, into what the ops take."""

import operator
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

# TorchScript reads annotations and knows only tensors.
if TYPE_CHECKING:
    Array = Tensor | np.ndarray
else:
    Array = Tensor


def checked_int(name: str, value: Any, lowest: int, highest: float | None = None) -> int:
    """By default it must fit int64."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    # refine=True would pass for 1, which stores the vectors and finds nothing more.
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < lowest or (highest is not None and number > highest):
        bounds = f"at least {lowest}" if highest is None else f"{lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, got {number}")
    if highest is None and number >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {number}")
    return number


def is_distributed(x: Any) -> bool:
    """Whether it is a DTensor, whose class is slow to import."""
    return type(x) is not Tensor and hasattr(x, "full_tensor")


def as_array(name: str, values: Any) -> Array:
    """A tensor or a NumPy array of real numbers. Nothing is read from a memory map."""
    if type(values) is Tensor:
        return values
    if isinstance(values, Tensor):
        return values.full_tensor() if is_distributed(values) else values  # type: ignore[attr-defined]
    wanted = f"{name} must be a tensor or a NumPy array of real numbers"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{wanted}, got a {type(values).__name__} that makes no array; join batches with "
            "torch.cat, and pad rows of ids to one length with -1"
        ) from error
    if array.dtype.kind not in "biuf":
        is_unread = array.ndim == 0 and array.dtype == object and isinstance(values, Iterable)
        got = "; gather its items first, as with list()" if is_unread else f" of {array.dtype}"
        raise TypeError(f"{wanted}, got {type(values).__name__}{got}")
    return array


def as_tensor(name: str, values: Any) -> Tensor:
    array = as_array(name, values)
    if isinstance(array, Tensor):
        return array
    # torch takes no read-only memory, foreign byte order or long double, nor a negative or odd
    # stride, which NumPy overlooks along a dimension of one.
    dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.float64
    array = np.require(array, dtype, ["C", "W", "A"])
    is_odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return torch.from_numpy(array.copy() if is_odd else array)


def dtype_of(x: Array) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) else as_tensor("x", np.empty(0, x.dtype)).dtype


def as_floats(name: str, x: Tensor) -> Tensor:
    """``x`` in a dtype that the ops take."""
    if x.dtype == torch.float32 or x.dtype == torch.float16 or x.dtype == torch.bfloat16:
        return x
    if x.is_complex():
        raise TypeError(f"{name} must be real, got a complex tensor")
    return x.float()


def as_ids(name: str, ids: Array, device: torch.device) -> Tensor:
    if not torch.jit.is_scripting():
        ids = as_tensor(name, ids)
    assert isinstance(ids, Tensor)
    if ids.dtype == torch.bool:
        raise TypeError(f"{name} must hold int64 ids, not a bool mask; pass ids[mask]")
    # An empty Python list arrives as floats.
    if (ids.is_floating_point() or ids.is_complex()) and ids.numel() > 0:
        raise TypeError(f"{name} must hold int64 ids, got floating-point numbers")
    return ids.to(device, torch.int64)


def as_id_set(name: str, ids: Array, device: torch.device) -> Tensor:
    """As :func:`as_ids`, where a mask might be given in their place."""
    if not torch.jit.is_scripting():
        ids = as_tensor(name, ids)
    assert isinstance(ids, Tensor)
    # More bytes than there are ids for them to name.
    is_suspect = ids.dtype == torch.uint8 and ids.dim() > 0 and not torch.compiler.is_compiling()
    if is_suspect and ids.size(-1) > 256 and ids.numel() > 0 and int(ids.max()) <= 1:
        raise TypeError(
            f"{name} looks like a mask, but uint8 values are taken for ids; pass "
            + ("mask.bool(), indexed by id" if name == "allow" else "ids[mask.bool()]")
        )
    return as_ids(name, ids, device)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(purpose: str, size: int, device: torch.device, remedy: str = "") -> None:
    """For work in several steps, which would otherwise fail only after the first few."""
    if size > (memory := total_memory(device)):
        raise torch.OutOfMemoryError(
            f"{device.type.upper()} out of memory. {purpose} needs {size / 2**30:,.0f} GiB, and "
            f"there are {memory / 2**30:,.0f} in all{remedy}"
        )


def check_width(name: str, shape: list[int], width: int) -> None:
    if len(shape) == 0 or shape[-1] != width:
        hint = ""
        if len(shape) == 2 and shape[0] == width:
            hint = "; it looks transposed, so pass its .T"
        raise ValueError(f"{name} must have shape [..., {width}], got {list(shape)}{hint}")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor; convert it with torch.as_tensor")
    if x.device != device:
        raise ValueError(
            f"{name} must be on {device} like the module, got {x.device}; move one with .to()"
        )


def checked_weights(weights: Any, shapes: list[tuple[int, ...]], device: torch.device) -> Tensor:
    """Float32 weights of one of ``shapes``, scaled so that the largest is 1."""
    given = as_tensor("weights", weights).detach()
    if tuple(given.shape) not in shapes:
        expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(f"weights must have shape {expected}, got {list(given.shape)}")
    given = given.to(device, torch.float64)
    if not bool((given.isfinite() & (given >= 0)).all() & (given > 0).any()):
        raise ValueError("weights must be finite, at least 0, and not all 0")
    return (given / given.max()).float()
