"""Changes to a module that happen whole or not at all."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Table = dict[str, Any]
_innermost: ContextVar["Transaction | None"] = ContextVar("transaction", default=None)


def tables_of(module: nn.Module) -> list[Table]:
    """Where it and its children keep their attributes."""
    return [table for it in module.modules() for table in (it._buffers, it._parameters, vars(it))]


class Transaction:
    """Restores ``tables`` on any exception, Ctrl-C included. It may be nested.

    It avoids generators and torch's context managers, which cost more than adding a row does.
    """

    def __init__(self, tables: list[Table], in_inference_mode: bool) -> None:
        self.tables, self.saved = tables, list(map(dict.copy, tables))
        self.steps_back: list[Callable[[], Any]] = []
        # What is made in inference mode could never be changed outside it.
        is_right = in_inference_mode == torch.is_inference_mode_enabled()
        self.mode = None if is_right else torch.inference_mode(in_inference_mode)

    def __enter__(self) -> None:
        self.was_tracking, self.outer = torch.is_grad_enabled(), _innermost.get()
        if self.mode is not None:
            self.mode.__enter__()
        torch._C._set_grad_enabled(False)  # second, as leaving inference mode turns gradients on
        _innermost.set(self)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is not None:
                self.undo()
            elif self.outer is not None:
                self.outer.steps_back.append(self.undo)
        finally:
            _innermost.set(self.outer)
            self.outer = None  # a cycle would keep replaced rows alive
            if self.mode is not None:
                self.mode.__exit__(None, None, None)
            torch._C._set_grad_enabled(self.was_tracking)

    def undo(self) -> None:
        for step in reversed(self.steps_back):
            step()
        for table, entries in zip(self.tables, self.saved, strict=True):
            table.update(entries)


def is_in_transaction() -> bool:
    return _innermost.get() is not None


def steps_back_for(tensor: Tensor) -> list[Callable[[], Any]] | None:
    """Where to add a step that undoes a write to ``tensor``, before the write. A tensor that the
    transaction did not begin with needs none."""
    transaction = _innermost.get()
    assert transaction is not None
    for entries in transaction.saved:
        for original in entries.values():
            if original is tensor:
                return transaction.steps_back
    return None


def will_write(tensor: Tensor, rows: Tensor | None = None) -> None:
    """Lets the transaction undo a write to ``tensor``, or to these rows of it."""
    if (steps := steps_back_for(tensor)) is None:
        return
    if rows is None:
        steps.append(partial(tensor.detach().copy_, tensor.clone()))
    else:
        steps.append(partial(tensor.index_copy_, 0, rows, tensor.index_select(0, rows)))
