import pytest

import torchpq


@pytest.fixture(params=torchpq.build_info()["instruction_sets"])
def cpu_backend(request):
    before = torchpq._C.instruction_set()
    torchpq._C.use_instruction_set(request.param)
    yield
    torchpq._C.use_instruction_set(before)


@pytest.fixture
def one_thread(set_threads):
    set_threads(1)
