"""Reads a large input in chunks, on the device that will work on them."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from torchpq._arguments import Array, as_floats, as_tensor
from torchpq._progress import tracked


def first_bad_row(x: Tensor) -> int:
    """The first row of ``x [N, D]`` that is not finite, or -1."""
    # One fast pass clears most input. A sum of narrower floats would overflow.
    terms = x if x.dtype == torch.float32 else torch.ops.torchpq.l2norm(x)
    if math.isfinite(float(terms.sum())):
        return -1
    bad = x.isfinite().all(-1).logical_not().nonzero()
    return int(bad[0]) if bad.numel() > 0 else -1


def finite_floats(x: Tensor, first_row: int) -> Tensor:
    """A chunk of the argument ``x`` that starts at ``first_row``, ready for the ops."""
    floats = as_floats("x", x)
    bad = first_bad_row(floats) if x.is_floating_point() else -1
    if bad >= 0:
        raise ValueError(
            f"row {first_row + bad} of x is not finite in float32; drop or repair such rows"
        )
    return floats


def chunk_rows(width: int, device: torch.device) -> int:
    """Rows to handle at once: a GPU wants few launches, a CPU wants to stay in its cache."""
    elements = 1 << 21 if device.type == "cpu" else 1 << 26
    return max(1, elements // max(1, width))


def rows_to_encode(x: Array, row_bytes: int, device: torch.device) -> int:
    """As ``chunk_rows``, but so that a chunk's few float32 copies, if they are large, take less
    than all of ``x [N, D]`` does at ``row_bytes`` a row."""
    # A GPU needs larger chunks to be busy. The CPU's heap keeps several that have been freed.
    least, share = (1 << 20, 48) if device.type == "cpu" else (1 << 23, 24)
    elements = max(least, x.shape[0] * row_bytes // share)
    return min(chunk_rows(x.shape[1], device), max(1, elements // x.shape[1]))


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def _uploaded(rows: Tensor, device: torch.device) -> Tensor:
    """``rows.to(device)``, while the GPU goes on with the work that it has been given."""
    with torch.cuda.stream(_upload_stream(device)):
        copy = rows.to(device)  # complete on return
    copy.record_stream(torch.cuda.current_stream(device))
    return copy


def chunk_starts(x: Array, step: int, label: str, progress: bool | None) -> list[int]:
    """The first row of each chunk of ``x [N, D]``. There is at least one."""
    count = max(1, x.shape[0])
    if not torch.jit.is_scripting():
        return tracked(range(0, count, step), label, progress)  # type: ignore[return-value]
    return [start for start in range(0, count, step)]


def chunk_at(x: Array, start: int, step: int, device: torch.device) -> Tensor:
    rows = x if step >= x.shape[0] else x[start : start + step]
    if not torch.jit.is_scripting():
        rows = as_tensor("x", rows)
        # The first copy waits for the current stream, which may still be writing x.
        if start > 0 and rows.is_cpu and device.type == "cuda":
            return _uploaded(rows.detach(), device)
    assert isinstance(rows, Tensor)
    return rows.detach().to(device)


def chunks(
    x: Array, device: torch.device, label: str, progress: bool | None
) -> Iterator[tuple[int, Tensor]]:
    step = chunk_rows(x.shape[1], device)
    return ((at, chunk_at(x, at, step, device)) for at in chunk_starts(x, step, label, progress))
