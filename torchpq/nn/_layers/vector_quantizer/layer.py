"""The layer: its arguments, its loss, and when it learns."""

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpq._arguments import (
    as_floats,
    as_ids,
    as_tensor,
    check_device,
    checked_int,
    is_distributed,
)
from torchpq._kmeans import looked_up
from torchpq.nn._autograd import is_tracked
from torchpq.nn._geometry import unit
from torchpq.nn._layers.masking import checked_mask
from torchpq.nn._layers.vector_quantizer import learning, recomputation
from torchpq.nn._layers.vector_quantizer.stages import (
    Stages,
    output_and_loss,
    quantize,
    summarize,
    usable_rows,
)
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import Axis, Decay, Distance, Flag, Size, Unsaved, Weight


class _Group:
    """A process group, which a deep copy shares and a pickle cannot hold."""

    def __init__(self, group: Any = None) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Group":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@public
class VectorQuantizer(Module):
    """The quantizer of VQ-VAEs and neural codecs. It starts from its first training batch.

    Args:
        dim: The number of channels, which lie along ``axis``.
        codebook_size: The number of codewords of each stage and group.
        stages: Each quantizes what the earlier ones left.
        groups: Each quantizes a slice of the channels.
        decay: Of the codebook's moving average. With ``None`` it is a parameter.
        commitment: The weight of the loss that pulls inputs to their codewords.
        metric: ``"l2"``, or ``"cosine"`` to normalise each stage's input and codewords.
        sync: Learn from the rows of all ranks of ``process_group``, once there are ranks.
    """

    __jit_unused_properties__ = ["process_group", "usage"]  # noqa: RUF012
    if TYPE_CHECKING:
        dim: int
        codebook_size: int
        stages: int
        groups: int
        decay: float | None
        commitment: float
        metric: str
        axis: int
        sync: bool
        codebook: Tensor
        counts: Tensor
        idle: Tensor
        calls: Tensor

    def __init__(
        self,
        dim: Size,
        codebook_size: Size,
        *,
        stages: Size = 1,
        groups: Size = 1,
        decay: Decay = 0.99,
        commitment: Weight = 0.25,
        metric: Distance = "l2",
        axis: Axis = -1,
        sync: Flag = True,
        process_group: Unsaved = None,
    ) -> None:
        super().__init__(locals())
        if self.dim % self.groups != 0:
            raise ValueError(f"groups must divide dim={dim}, got {groups}")
        shape = self.stages, self.groups, self.codebook_size
        if self.decay is None:
            self.codebook = nn.Parameter(torch.zeros(*shape, self.dim // self.groups))
        else:
            codebook = torch.zeros(*shape, self.dim // self.groups, dtype=torch.float32)
            self.register_buffer("codebook", codebook)
        self.register_buffer("counts", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("idle", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self._history, self._is_sharded = recomputation.History(), False
        if process_group is not None:
            self.process_group = process_group

    @property
    def process_group(self) -> Any:
        return getattr(self.__dict__.get("_group"), "group", None)

    @process_group.setter
    def process_group(self, group: Any) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a group that holds this rank, got {group!r}")
        self._group = _Group(group)

    @property
    def usage(self) -> Tensor:
        """Each codeword's recent share of the rows, ``[stages, groups, codebook_size]``."""
        return self.counts / self.counts.sum(-1, keepdim=True).clamp_min(1e-30)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, stages: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Quantizes ``x`` by the first ``stages``, and in training mode then updates the codebook.

        Returns the quantized values, through which gradients pass straight to ``x``; the int64
        indices ``[..., stages * groups]``; and the loss. Where ``mask`` is false, the value is
        zero, the index -1, and ``x`` has no effect.
        """
        x, used = self._channels_last(x), self._stages_used(stages)
        if mask is not None:
            mask = checked_mask(mask, x).flatten()
        rows = x if _is_rows(x) else x.reshape(-1, self.dim)
        if not self.training:
            self._check_started()
            quantized, loss, done, _ = self._quantize(rows, mask, self.codebook, used, False)
        elif torch.jit.is_scripting():
            raise RuntimeError("a scripted VectorQuantizer cannot train; call eval() on it")
        else:
            quantized, loss, done = self._step(rows, mask, used)
        if _is_rows(x):
            return _moved(quantized, -1, self.axis), done.indices, loss
        return _moved(quantized.view(x.shape), -1, self.axis), _shaped_like(done.indices, x), loss

    @torch.jit.export
    def encode(self, x: Tensor) -> Tensor:
        """The indices that a call on ``x`` would return. It changes nothing, even in training."""
        self._check_started()
        x, codebooks = self._channels_last(x).detach(), self._as_used(self.codebook.detach())
        done = quantize(x.reshape(-1, self.dim), codebooks, None, self.metric == "cosine", False)
        return _shaped_like(done.indices, x)

    @torch.jit.export
    def decode(self, indices: Tensor) -> Tensor:
        """What the ``indices`` of the first stages stand for, in the codebook's dtype. -1 is 0."""
        self._check_started()
        indices, groups = as_ids("indices", indices, self.codebook.device), self.groups
        width = indices.size(-1) if indices.dim() > 0 else 0
        if width == 0 or width % groups != 0 or width > self.stages * groups:
            raise ValueError(
                f"indices must end in {groups} for each of 1 to {self.stages} stages, got shape "
                f"{list(indices.shape)}"
            )
        if indices.is_cpu and not torch.compiler.is_compiling():
            indices = _checked_range(indices, self.codebook_size)
        # On a GPU the lookup fails, where an index would otherwise stray into another group.
        is_outside = (indices < -1) | (indices >= self.codebook_size)
        labels = indices.clamp_min(0).masked_fill(is_outside, groups * self.codebook_size)
        total = torch.zeros((), dtype=torch.float32, device=indices.device)
        for stage, own in enumerate(labels.split(groups, -1)):
            codewords = looked_up(self.codebook[stage], own).unflatten(-1, [groups, -1])
            is_absent = indices.narrow(-1, stage * groups, groups).unsqueeze(-1) < 0
            total = total + self._as_used(codewords).masked_fill(is_absent, 0)
        return total.flatten(-2).movedim(-1, self.axis).to(self.codebook.dtype)

    def _quantize(
        self, rows: Tensor, mask: Tensor | None, codebook: Tensor, used: int, learns: bool
    ) -> tuple[Tensor, Tensor, Stages, Tensor]:
        """The output, the loss, and for learning the stages and their summary's ``ends``."""
        codebooks = self._as_used(codebook if used == self.stages else codebook[:used])
        is_cosine = self.metric == "cosine"
        done = quantize(rows, codebooks, mask, is_cosine, learns)
        summary = summarize(done, self.dim, self.commitment, self.decay is None)
        quantized, loss = output_and_loss(
            rows, codebooks, mask, done, summary, is_cosine, self.commitment
        )
        return quantized, loss, done, summary.ends

    @torch.jit.unused
    def _step(self, rows: Tensor, mask: Tensor | None, used: int) -> tuple[Tensor, Tensor, Stages]:
        if self._is_sharded:
            raise RuntimeError(
                "FSDP has sharded this VectorQuantizer's codebook, which could then neither start "
                "nor revive; put it into ignored_params, or give the layer a decay"
            )
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and recomputation.is_recomputing():
            codebook = self._standing_in(self._history.codebook_for(_identifying(rows, mask)))
            return self._quantize(rows, mask, codebook, used, False)[:3]

        is_first, group, is_cosine = not self._fitted, self._ranks(), self.metric == "cosine"
        learned = learning.Codewords(self.codebook.detach(), self.counts, self.idle, self.calls)
        if is_first:
            is_usable = _usable(rows, mask)
            total = learning.start_codebook(learned, rows.detach(), is_usable, group, is_cosine)
            self._fitted = is_compiling or bool(total)
        if is_compiling:
            codebook = self._standing_in(torch.ops.torchpq_layers.snapshot(learned.values))
        else:
            if recomputation.may_be_recomputed():
                self._history.record(_identifying(rows, mask), learned.values)
            # Backward may read a parameter, which a revival changes.
            codebook = self.codebook.clone() if self.decay is None else self.codebook

        quantized, loss, done, ends = self._quantize(rows, mask, codebook, used, True)
        if is_compiling:
            self._history.refuse_checkpoint(done.is_usable)
        learning.update_codebook(learned, done, ends, group, self.decay, is_cosine, not is_first)
        return quantized, loss, done

    def _standing_in(self, copy: Tensor) -> Tensor:
        """``copy``, whose gradient goes to the codebook."""
        if not is_tracked([self.codebook]):
            return copy
        return copy + (self.codebook - self.codebook.detach())

    def _ranks(self) -> Any:
        """The group to learn with, or None."""
        if not (self.sync and dist.is_available() and dist.is_initialized()):
            return None
        group = dist.group.WORLD if self.process_group is None else self.process_group
        return group if dist.get_world_size(group) > 1 else None

    def _as_used(self, codewords: Tensor) -> Tensor:
        return unit(codewords.float()) if self.metric == "cosine" else codewords.float()

    def _channels_last(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and not isinstance(x, Tensor):
            x = as_tensor("x", x).to(self.counts.device)
        if not torch.jit.is_tracing():  # a trace would warn about each size that is compared
            check_device("x", x, self.counts.device)
            if self.axis < -x.dim() or self.axis >= x.dim() or x.size(self.axis) != self.dim:
                raise ValueError(
                    f"x must have {self.dim} channels along axis={self.axis}, got shape "
                    f"{list(x.shape)}"
                )
        return _moved(x if x.is_floating_point() else as_floats("x", x), self.axis, -1)

    def _stages_used(self, stages: int | None) -> int:
        if stages is None:
            return self.stages
        if not torch.jit.is_scripting() and not isinstance(stages, int):
            stages = checked_int("stages", stages, 1, self.stages)
        if stages < 1 or stages > self.stages:
            raise ValueError(f"stages must be 1 to {self.stages}, got {stages}")
        return stages

    def _check_started(self) -> None:
        if not self._fitted:
            raise RuntimeError(
                "this VectorQuantizer has no codebook yet; call it on a batch in training mode, "
                "or load a state dict"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP shows a call only a copy of a sharded parameter, and drops what is written to it.
        if name == "codebook" and is_distributed(value):
            self._is_sharded = True
        super().__setattr__(name, value)

    def _keeps_dtype(self, name: str) -> bool:
        return name != "codebook" or self.decay is not None


# A view that changes nothing would still cost a small step a tenth of its time, forward and back.


def _is_rows(x: Tensor) -> bool:
    return x.dim() == 2 and not torch.jit.is_tracing()


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else x.movedim(source, destination)


def _shaped_like(indices: Tensor, x: Tensor) -> Tensor:
    return indices.view(list(x.shape[:-1]) + [indices.size(1)])  # noqa: RUF005


def _usable(rows: Tensor, mask: Tensor | None) -> Tensor:
    is_finite = torch.ops.torchpq.l2norm(as_floats("x", rows.detach()), True) < math.inf
    return is_finite if mask is None else is_finite & mask


def _identifying(rows: Tensor, mask: Tensor | None) -> Tensor:
    """What tells one call from another. Padding may be anything, and differ when recomputed."""
    return usable_rows(rows.detach(), _usable(rows, mask))


@torch.jit.script_if_tracing
def _checked_range(indices: Tensor, size: int) -> Tensor:
    """Returns ``indices``, as a trace can record no call without a result."""
    outside = indices[(indices < -1) | (indices >= size)]
    if outside.numel() > 0:
        raise IndexError(f"indices must be -1 to {size - 1}, got {int(outside[0])}")
    return indices
