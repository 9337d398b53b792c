"""Loads the op library and tells what it was built with."""

from pathlib import Path
from typing import Any

import torch  # noqa: F401

# After torch, whose libraries it links to. It loads the op library, which registers the ops.
from torchpq import _C  # isort: skip


def library_path() -> Path:
    """The shared library that registers the ops. It needs LibTorch but no Python."""
    return Path(__file__).resolve().with_name("libtorchpq.so")


def build_info() -> dict[str, Any]:
    """What this build can do: its CUDA architectures, CPU instruction sets and compiler."""
    return {
        "cuda": bool(_C.cuda_architectures),
        "cuda_architectures": _C.cuda_architectures.split(),
        "instruction_set": _C.instruction_set(),
        "instruction_sets": _C.instruction_sets(),
        "compiler": _C.compiler,
    }
