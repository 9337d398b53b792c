"""Fixtures that run a test on every device, and the markers that a plain run leaves out."""

import gc

import pytest
import torch

from ops.scans import cuda_scan
from torchpq import _C, build_info

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
CUDA_BOUNDED = pytest.param("cuda-bounded", marks=pytest.mark.cuda)
OPT_IN_MARKERS = ("slow", "huge")


def pytest_collection_modifyitems(config, items):
    """Tests marked slow or huge run only when -m names their marker."""
    unwanted = {name for name in OPT_IN_MARKERS if name not in config.option.markexpr}
    dropped = {item for item in items if unwanted & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_configure():
    gc.set_threshold(100_000)  # by default, collecting garbage takes a fifteenth of the time


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk torch and all the tests


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """Last, so that one case runs on all back ends in a row and they can share its reference."""
    if "backend" in metafunc.fixturenames:
        backends = [*_C.instruction_sets(), CUDA, CUDA_BOUNDED]
        metafunc.parametrize("backend", backends, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if not build_info()["cuda"]:
            pytest.skip("needs a build with CUDA")


def pytest_runtest_teardown(item):
    """Leaves room for other processes on the GPU. Small caches stay, as refilling them is slow."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved(0) > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    """Sets torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """The string "cpu", then "cuda"."""
    return request.param


@pytest.fixture
def backend(request):
    """As `device`, with "cpu" once for each instruction set that this processor has.

    "cuda" comes a second time with the tensor-core scan forced, which small searches do not take.
    """
    if request.param.startswith("cuda"):
        with cuda_scan("fastest" if request.param == "cuda" else "bounded"):
            yield "cuda"
        return
    before = _C.instruction_set()
    _C.use_instruction_set(request.param)
    yield "cpu"
    _C.use_instruction_set(before)
