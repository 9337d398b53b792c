"""Forces a scan, whatever the cost model would choose, and tells which paths a call took."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

from torchpq import _C

forced = SimpleNamespace(scan="fastest")


@contextmanager
def cuda_scan(name):
    before, forced.scan = forced.scan, name
    _C.use_cuda_scan(getattr(_C.CudaScan, name))
    try:
        yield
    finally:
        forced.scan = before
        _C.use_cuda_scan(getattr(_C.CudaScan, before))


@contextmanager
def counting(cpu_method=""):
    """Once it ends, what it yields holds the counts that docs/testing.md lists."""
    counts = Counter()
    _C.start_counting(cpu_method)
    try:
        yield counts
    finally:
        counts.update(_C.stop_counting())


def assert_forced_scan_ran(counts, case, is_ordinary):
    """On ordinary data the bounded scan must settle most queries itself."""
    if forced.scan == "exact" and case.q * case.k > 0:
        assert counts["exact"] and not counts["bounded"], counts
    if forced.scan == "integer" and case.q * case.n > 0 and 0 < case.k <= 2048:
        assert counts["integer"], counts
        assert not is_ordinary or counts["fell_back"] == 0, counts
    if forced.scan == "bounded" and case.q > 0 and 0 < case.k <= min(case.n, 10_000):
        assert counts["bounded"], counts
        assert not is_ordinary or counts["fell_back"] <= case.q // 2, counts
