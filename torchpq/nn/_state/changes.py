"""Changes to a module that happen whole or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Of the innermost transaction: the ids of the tensors that it began with, and the steps back.
_current: ContextVar[tuple[set[int], list[Callable[[], Any]]]] = ContextVar("transaction")


@contextmanager
def transaction(module: nn.Module, in_inference_mode: bool) -> Iterator[None]:
    """Restores every attribute on any exception, Ctrl-C included. It may be nested."""
    tables: list[dict[str, Any]] = []
    for part in module.modules():
        tables += [part.__dict__, part._parameters, part._buffers]
    undo: list[Callable[[], Any]] = [partial(table.update, dict(table)) for table in tables]
    outer = _current.get(None)
    # What is made in inference mode could never be changed outside it. Leaving that mode turns
    # gradients on, so no_grad comes second.
    with torch.inference_mode(in_inference_mode), torch.no_grad():
        token = _current.set(({id(value) for table in tables for value in table.values()}, undo))
        try:
            yield
        except BaseException:
            for step in reversed(undo):
                step()
            raise
        finally:
            _current.reset(token)
    if outer is not None:
        outer[1].extend(undo)


def will_undo(tensor: Tensor, step: Callable[[], Any]) -> None:
    """Lets the transaction undo a write to ``tensor`` by ``step``, also one that was not made."""
    originals, undo = _current.get()
    if id(tensor) in originals:
        undo.append(step)


def will_write(tensor: Tensor, rows: Tensor | None = None) -> None:
    """Lets the transaction undo a write to ``tensor``, or to these rows of it."""
    originals, undo = _current.get()
    if id(tensor) in originals and rows is None:
        undo.append(partial(tensor.detach().copy_, tensor.clone()))
    elif id(tensor) in originals and rows is not None:
        undo.append(partial(tensor.index_copy_, 0, rows, tensor.index_select(0, rows)))
