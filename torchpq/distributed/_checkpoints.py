"""Checkpoints of whole models, on ``torch.distributed.checkpoint``.

That loads into tensors of the right shape, which an index cannot offer before it has seen its rows.
So torchpq's modules are read by the shapes in the checkpoint, and load a state as they always do.
The rows of a ``ShardedIndex`` lie under ``shard_<rank>.`` within its state.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpq._arguments import is_distributed
from torchpq.distributed._exchange import gathered
from torchpq.distributed._reader import Reader, State, call_checkpoint
from torchpq.distributed._sharded_index import ShardedIndex
from torchpq.nn._indexes.shard import Shard
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import Module

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


def save(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """Writes a plain, DDP or FSDP2 ``model``, and its ``optimizer``, into ``folder``.

    All ranks of ``group`` call it. An index that differs between them must be a ``ShardedIndex``.
    """
    import torch.distributed.checkpoint as dcp  # seconds of imports
    from torch.distributed.checkpoint import state_dict as states

    state, ranks = states.get_model_state_dict(model), _place(group)[1]
    common: dict[str, str] = {}  # the index of each key that several ranks may hold
    for prefix, index, (rank, shards) in _torchpq_modules(model):
        if isinstance(index, VectorIndex):
            own = f"{prefix}shard_{rank}."
            for key in Shard(index).row_keys if shards > 1 else []:
                state[own + key] = state.pop(prefix + key)
            is_alone = lambda key: shards == ranks and key.startswith(own)  # noqa: B023, E731
            common |= {key: prefix for key in state if key.startswith(prefix) and not is_alone(key)}
    if ranks > 1:
        _check_ranks_agree(state, common, group)
    checkpoint: State = {"model": state}
    if optimizer is not None:
        is_fresh = not optimizer.state
        checkpoint["optimizer"] = states.get_optimizer_state_dict(model, optimizer)
        if is_fresh:  # that has made up a state, and counted a step
            optimizer.state.clear()
            checkpoint["optimizer"]["state"] = {}
    call_checkpoint(
        dcp.save, checkpoint, folder, process_group=group, no_dist=not dist.is_initialized()
    )


def load(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """Reads what :func:`save` wrote in ``folder`` into ``model`` and its ``optimizer``.

    All ranks of ``group`` call it, however many saved. If it fails on one it raises on all, and
    torchpq's modules stay as they were.
    """
    from torch.distributed.checkpoint import state_dict as states

    def on_all_ranks(work: Callable[[], None]) -> None:
        gathered(work, group) if dist.is_initialized() else work()

    state, modules = states.get_model_state_dict(model), list(_torchpq_modules(model))
    parameters = {
        key: x for key, x in state.items() if is_distributed(x)
    }  # their states shard alike

    def load_ours() -> None:
        checkpoint = Reader(folder)
        for prefix, module, place in modules:
            own = {
                key.removeprefix(prefix): state.pop(key)
                for key in list(state)
                if key.startswith(prefix)
            }
            try:
                module.load_state_dict(checkpoint.state_of(module, prefix, own, place))
            except RuntimeError as error:
                raise RuntimeError(
                    f"{prefix[:-1] or 'the model'} cannot be loaded: {error}"
                ) from error

    def load_others() -> None:
        checkpoint = Reader(folder)
        if optimizer is not None:  # first, as the model's tensors are filled in place
            saved = checkpoint.optimizer_state(parameters)
        checkpoint.fill({"model": state})
        if optimizer is not None:
            states.set_optimizer_state_dict(model, optimizer, saved)
        if state:
            states.set_model_state_dict(model, state, options=states.StateDictOptions(strict=False))

    with ExitStack() as changes:
        for _, module, _ in modules:
            changes.enter_context(module._editing())
        on_all_ranks(load_ours)
        on_all_ranks(load_others)


def _place(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def _torchpq_modules(
    module: nn.Module, prefix: str = "", place: tuple[int, int] = (0, 1)
) -> Iterator[tuple[str, Module, tuple[int, int]]]:
    """Each with the prefix that a checkpoint gives it, and its shard's rank and number of ranks."""
    if isinstance(module, Module):
        yield prefix, module, place
        return
    for name, child in module._modules.items():
        if child is not None:
            is_wrapper = name in _WRAPPED or isinstance(module, nn.parallel.DistributedDataParallel)
            is_shard = isinstance(module, ShardedIndex) and name == "index"
            own = _place(module.group) if is_shard else (0, 1)  # type: ignore[arg-type]
            yield from _torchpq_modules(child, prefix if is_wrapper else f"{prefix}{name}.", own)


def _check_ranks_agree(
    state: State, keys: dict[str, str], group: "dist.ProcessGroup | None"
) -> None:
    """Of tensors under one key, the checkpoint would keep any one and say nothing."""

    def digest(x: Tensor) -> bytes:
        return hashlib.sha256(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()

    def digests() -> dict[str, tuple[str, bytes]]:
        plain = [key for key in keys if type(state[key]) is Tensor]
        return {key: (keys[key], digest(state[key])) for key in plain}

    first: dict[str, tuple[int, bytes]] = {}
    for rank, theirs in enumerate(gathered(digests, group)):
        for key, (prefix, found) in theirs.items():
            other, expected = first.setdefault(key, (rank, found))
            if found != expected:
                raise ValueError(
                    f"the index {prefix[:-1] or 'given as the model'!r} differs between ranks "
                    f"{other} and {rank} in {key.removeprefix(prefix)}; only the rows of a "
                    "ShardedIndex may differ"
                )
