"""A C++ program loads a scripted encoder and index through LibTorch and finds Python's ids."""

import subprocess
from pathlib import Path

import pytest
import torch

import torchpq

pytestmark = pytest.mark.slow


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, text=True)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    run(
        "cmake",
        Path(__file__).parent,
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
        f"-DTORCHPQ_LIBRARY={torchpq.library_path()}",
        cwd=folder,
    )
    run("cmake", "--build", ".", cwd=folder)
    libraries = run("ldd", "search", cwd=folder)
    assert "libtorchpq" in libraries and "libpython" not in libraries

    def ids_found(model, *inputs):
        torch.jit.script(model).save(folder / "model.pt")
        files = [f"input{number}.pt" for number in range(len(inputs))]
        for tensor, name in zip(inputs, files, strict=True):
            torch.save(tensor, folder / name)
        return list(map(int, run("./search", "model.pt", *files, cwd=folder).split()))

    return ids_found


def test_libtorch_reproduces_python(search):
    index = torchpq.nn.IVFPQIndex(16, 8, 4, nprobe=3, rotate=True)
    x, queries = torch.randn(1000, 16), torch.randn(20, 24)
    index.fit(x).add(x, torch.arange(1000) * 7)
    model = torch.nn.Sequential(torch.nn.Linear(24, 16), index)
    assert search(model, queries) == model(queries)[1].flatten().tolist()


class WithinShop(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, queries, shops):
        return self.index(queries, where={"shop ==": shops})


def test_scalar_codes_under_a_filter(search):
    index = torchpq.nn.IVFSQIndex(16, 8, nprobe=2, refine=2, fields={"shop": torch.int64})
    x, queries, shops = torch.randn(1000, 16), torch.randn(20, 16), torch.arange(20)
    index.fit(x).add(x, fields={"shop": torch.arange(1000) % 20})
    model = WithinShop(index)
    found = search(model, queries, shops)
    assert found == model(queries, shops)[1].flatten().tolist()
    assert [row % 20 for row in found] == shops.repeat_interleave(10).tolist()
