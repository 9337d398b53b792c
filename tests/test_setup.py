"""Which GPUs setup.py builds for, given stand-ins for nvcc and nvidia-smi."""

import os
import re
import runpy

import pytest

from manual import ROOT


@pytest.fixture
def targets(tmp_path, monkeypatch):
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("CUDA_HOME", "TORCHPQ_CUDA"):
        monkeypatch.delenv(name, raising=False)

    def build_for(listed, release="13.0"):
        banner = f"Cuda compilation tools, release {release}, V{release}.88"
        for name, output in {"nvcc": banner, "nvidia-smi": "8.9\n7.5\n8.9"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        steps = runpy.run_path(str(ROOT / "setup.py"))["ninja_file"]("_C.so")
        flags = next(line for line in steps.splitlines() if "-gencode" in line)
        return " ".join(re.findall(r",code=(\w+)", flags))

    return build_for


@pytest.mark.parametrize(
    ("listed", "release", "expected"),
    [
        ("", "12.2", "sm_80 sm_90a compute_90"),
        ("", "12.8", "sm_80 sm_90a compute_90 sm_100 sm_120"),
        ("native", "13.0", "sm_89"),
        ("Turing;Hopper", "13.0", "sm_90a compute_90"),
        ("7.0 8.6 12.0+PTX", "13.0", "sm_86 sm_120 compute_120"),
    ],
)
def test_architectures(targets, listed, release, expected):
    assert targets(listed, release) == expected


def test_an_old_nvcc_is_refused(targets):
    with pytest.raises(SystemExit, match=r"nvcc 12\.2 or newer.* is 12\.1.*TORCHPQ_CUDA=0"):
        targets("", "12.1")


def test_old_gpus_alone_are_refused(targets):
    with pytest.raises(SystemExit, match=r"8\.0 or newer, got '7\.5'"):
        targets("7.5")
