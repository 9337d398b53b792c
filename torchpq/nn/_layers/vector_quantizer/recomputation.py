"""Activation checkpointing repeats a call in backward, after the codebook has moved on."""

from dataclasses import dataclass

import torch
from torch import Tensor

_KEPT_CALLS = 16


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_be_recomputed() -> bool:
    """A checkpoint either hooks the saved tensors, or runs in an autograd function's forward."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@dataclass
class _Call:
    number: int
    fingerprint: Tensor
    codebook: Tensor
    is_finished: bool = False  # a backward has freed its graph


def _fingerprint(rows: Tensor) -> Tensor:
    return rows.detach().view(torch.int32).sum(0)


class History:
    """The codebooks of the calls that a backward may yet repeat."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.count = 0

    def record(self, rows: Tensor, codebook: Tensor) -> None:
        self.count += 1
        oldest = self.count - _KEPT_CALLS
        self.calls = [it for it in self.calls if not it.is_finished and it.number > oldest]
        self.calls.append(_Call(self.count, _fingerprint(rows), codebook.detach().clone()))

    def refuse_checkpoint(self, anything: Tensor) -> None:
        """The compiler leaves a checkpoint to eager mode if that has a side effect."""
        self.latest = anything

    def codebook_for(self, rows: Tensor) -> Tensor:
        """Only telling several calls apart waits for a GPU."""
        calls = self.calls
        if len(calls) != 1 or calls[0].is_finished:
            fingerprint = _fingerprint(rows)
            calls = [it for it in calls if torch.equal(it.fingerprint, fingerprint)]
        if len(calls) != 1:
            raise RuntimeError(
                "backward repeats a call of a VectorQuantizer, which cannot tell which one: "
                f"checkpointed calls that await a backward must be at most {_KEPT_CALLS}, with "
                "inputs that differ and are recomputed exactly; move it out of the checkpoint"
            )
        calls[0].is_finished = not torch._C._autograd._get_current_graph_task_keep_graph()
        return calls[0].codebook


def _snapshot(codebook: Tensor) -> Tensor:
    if is_recomputing():
        raise RuntimeError(
            "a checkpoint repeats a compiled VectorQuantizer, which would update it twice; move "
            "it out of the checkpoint, or leave it uncompiled"
        )
    return codebook.clone()


# A copy that the compiler cannot see through. It would drop a plain one, and in backward look the
# codewords up again in the updated codebook.
_library = torch.library.Library("torchpq_layers", "DEF")
_library.define("snapshot(Tensor codebook) -> Tensor")
_library.impl("snapshot", _snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("torchpq_layers::snapshot", torch.empty_like, lib=_library)
