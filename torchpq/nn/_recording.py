"""Whether a call is being recorded for later runs. A script must not ask."""

import torch
from torch import Tensor


def is_exporting() -> bool:
    """In older torch, ``torch.compiler.is_exporting()`` is true under ``torch.compile`` too."""
    return torch.compiler._is_exporting_flag


def is_capturing(x: Tensor) -> bool:
    """Whether a CUDA graph is recording what is done with ``x``."""
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )
