"""Quick ways to a module's members. ``nn.Module.__getattr__`` is slow for a short search."""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling


class Member:
    def __init__(self, table: str = "_buffers") -> None:
        self.table = table

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        try:
            return self if module is None else module.__dict__[self.table][self.name]
        except KeyError:
            raise AttributeError(self.name) from None

    if TYPE_CHECKING:  # nn.Module.__setattr__ does the setting

        def __set__(self, module: nn.Module, value: Any) -> None: ...


class GrowingBuffer(Member):
    """Also keeps ``torch.compile`` from taking the size for a constant, and so from recompiling
    after every change: Dynamo does that for all that it reaches through ``module._buffers``."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        try:
            if not is_dynamo_compiling():
                return module.__dict__["_buffers"][self.name]
            # Dynamo in torch 2.11 would rewrite module.__dict__["_buffers"] to module._buffers.
            return super(nn.Module, module).__getattribute__("__dict__")["_buffers"][self.name]
        except KeyError:
            raise AttributeError(self.name) from None


def attach(parent: nn.Module, name: str, child: nn.Module) -> None:
    """A child that is never replaced can be a plain attribute too."""
    parent.add_module(name, child)
    parent.__dict__[name] = child
