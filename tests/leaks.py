"""Measures memory: a call's peak, and what it leaves behind."""

import ctypes
import gc
import re
from pathlib import Path

import torch


class MallocTotals(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def held_bytes(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocTotals
    *_, mapped, _, _, in_arenas, _, _ = mallinfo2().values
    return mapped + in_arenas


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(call, device):
    """The call's result, and the most memory that it held at once, whatever ran before it."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return call(), torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are counted already
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = _resident("VmRSS")
    return call(), _resident("VmHWM") - before


def assert_no_leak(call, times, device):
    call()
    gc.collect()
    objects, held = len(gc.get_objects()), held_bytes(device)
    for _ in range(times):
        call()
    gc.collect()
    assert len(gc.get_objects()) < objects + 100
    assert held_bytes(device) < held + 24 * times  # No allocator hands out so little.
