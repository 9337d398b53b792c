"""Forces one of the CUDA scans, whatever the cost model would choose."""

from contextlib import contextmanager

from torchpq import _C


@contextmanager
def cuda_scan(name):
    _C.use_cuda_scan(getattr(_C.CudaScan, name))
    try:
        yield
    finally:
        _C.use_cuda_scan(_C.CudaScan.fastest)
