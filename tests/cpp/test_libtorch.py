"""A C++ program loads a scripted encoder and index through LibTorch and finds Python's ids."""

import subprocess
from pathlib import Path

import pytest
import torch

import torchpq


@pytest.mark.slow
def test_libtorch_reproduces_python(tmp_path):
    index = torchpq.nn.IVFPQIndex(16, 8, 4, nprobe=3, rotate=True)
    x, queries = torch.randn(1000, 16), torch.randn(20, 24)
    index.fit(x).add(x, torch.arange(1000) * 7)
    model = torch.nn.Sequential(torch.nn.Linear(24, 16), index)
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.save(queries, tmp_path / "queries.pt")

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    run(
        "cmake",
        Path(__file__).parent,
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
        f"-DTORCHPQ_LIBRARY={torchpq.library_path()}",
    )
    run("cmake", "--build", ".")
    libraries = run("ldd", "search").stdout
    assert "libtorchpq" in libraries and "libpython" not in libraries
    printed = run("./search", "model.pt", "queries.pt").stdout
    assert list(map(int, printed.split())) == model(queries)[1].flatten().tolist()
