import pytest
import torch

import torchpq


@pytest.fixture(params=torchpq.build_info()["instruction_sets"])
def cpu_backend(request):
    before = torchpq._C.instruction_set()
    torchpq._C.use_instruction_set(request.param)
    yield
    torchpq._C.use_instruction_set(before)


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
