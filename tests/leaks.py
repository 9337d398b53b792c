"""Finds what a call leaves behind: Python objects, and memory on its device."""

import ctypes
import gc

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


def assert_no_leak(call, times, device):
    call()
    gc.collect()
    objects, held = len(gc.get_objects()), held_bytes(device)
    for _ in range(times):
        call()
    gc.collect()
    assert len(gc.get_objects()) < objects + 100
    assert held_bytes(device) < held + 24 * times  # No allocator hands out so little.
