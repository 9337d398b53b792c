"""Clocks, memory, kernel profiles and the hardware's ceilings."""

import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
BUDGET_SECONDS = {"cuda": 0.06, "cpu": 0.5}
# Through mma.sync b1 and.popc on an H100. PyTorch has no call that could measure it live.
RECORDED_BIT_PAIRS_PER_SECOND = 5201e12


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def timed(call: Call, device: str) -> tuple[Any, float]:
    """What one synchronised call returns, and its seconds."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def time_once(call: Call, device: str) -> float:
    return timed(call, device)[1]


def wall_time(call: Call, device: str) -> float:
    """Median seconds of one synchronised call after a warm-up; one run, if that is long."""
    first = time_once(call, device)
    if first > 3:
        return first
    times: list[float] = []
    while len(times) < 3 or sum(times) < BUDGET_SECONDS[device]:
        times.append(time_once(call, device))
    return statistics.median(times)


def one_thread_time(call: Call, device: str) -> float:
    def use_threads(count: int) -> None:
        torch.set_num_threads(count)
        if faiss := sys.modules.get("faiss"):
            faiss.omp_set_num_threads(count)

    threads = torch.get_num_threads()
    use_threads(1)
    try:
        return wall_time(call, device)
    finally:
        use_threads(threads)


def graph_time(call: Call, device: str = "cuda") -> float:
    """Seconds of one call within a CUDA graph of many, so that launching costs nothing."""
    calls = 50 if min(time_once(call, device) for _ in range(2)) < 1e-4 else 10
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(calls):
            call()
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(5):
        graph.replay()  # Keeps the GPU busy while the host queues the replay that counts.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def peak_memory(call: Call, device: str) -> int:
    """The most bytes that the call held at once through torch's allocator, outputs included."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))]
    return int(torch.tensor(changes).cumsum(0).max())


def kernel_times(call: Call, device: str) -> list[tuple[str, int, float]]:
    """Name, count and seconds of the GPU kernels (or CPU ops) of one call.

    A few come launch by launch, and many summed by name, slowest first.
    """
    on_gpu = device == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        call()
        synchronize(device)
    launches = [
        (
            re.sub(r"void |\(anonymous namespace\)::|\w+::|\(.*\)$", "", event.name),
            (event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total) / 1e6,
        )
        for event in sorted(profiler.events(), key=lambda event: event.time_range.start)
        if not on_gpu or event.device_type == DeviceType.CUDA
    ]
    if len(launches) <= 25:
        return [(name, 1, seconds) for name, seconds in launches]
    by_name = defaultdict(list)
    for name, seconds in launches:
        by_name[name].append(seconds)
    totals = [(name, len(times), sum(times)) for name, times in by_name.items()]
    return sorted(totals, key=lambda total: -total[2])


@cache
def ceilings(device: str) -> dict[str, float]:
    """Bytes copied (read plus written) and matrix-product operations per second, measured now."""
    on_gpu = device == "cuda"
    source = torch.ones(2**28 if on_gpu else 2**26, device=device)
    target, size = torch.empty_like(source), 8192 if on_gpu else 1024
    matrix = torch.randn(size, size, dtype=torch.half if on_gpu else torch.float, device=device)
    # In a CUDA graph a copy would become a memcpy node, which is slower than a kernel.
    clock = graph_time if on_gpu else wall_time
    return {
        "bytes": 2 * source.nbytes / clock(lambda: torch.neg(source, out=target), device),
        "flops": 2 * size**3 / wall_time(lambda: matrix @ matrix, device),
    } | ({"bit_pairs": RECORDED_BIT_PAIRS_PER_SECOND} if on_gpu else {})
