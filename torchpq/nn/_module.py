"""What every torchpq module shares: settings, the state-dict format, and all-or-nothing changes."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchpq._inputs import checked_int
from torchpq.nn import _format
from torchpq.nn._format import StateError, StateReader

Self = TypeVar("Self", bound="Module")


def check_plain_layer(name: str, layer: Any, kind: type[nn.Module]) -> None:
    """Raises unless the weights of ``layer`` are all there is to it."""
    if not isinstance(layer, kind):
        raise TypeError(f"{name} must be an nn.{kind.__name__}, got {type(layer).__name__}")
    if type(layer).forward is not kind.forward:
        raise TypeError(
            f"{name} is a {type(layer).__name__}, whose own forward would be lost; fold what that "
            f"does, such as scaling, into the weight of a plain nn.{kind.__name__}"
        )


def checked_codebook_shape(name: str, dim: Any, m: Any, bits: Any) -> tuple[int, int, int]:
    """``[M, K, dsub]`` for vectors whose width is the argument called ``name``."""
    dim, m = checked_int(name, dim, 1), checked_int("m", m, 1)
    codewords = 2 ** checked_int("bits", bits, 1, 16)
    if dim % m != 0:
        first = min(m, dim)
        nearby = (count for step in range(first) for count in (first + step, first - step))
        nearest = next(count for count in nearby if dim % count == 0)
        raise ValueError(f"m must divide {name}={dim}, got {m}; the nearest valid m is {nearest}")
    return m, codewords, dim // m


class Module(nn.Module):
    """Each constructor argument is an attribute of the same name, and is saved in the state."""

    def __init__(self) -> None:
        super().__init__()
        self._fitted = False

    # What a subclass may define.

    @classmethod
    def _kind(cls) -> type["Module"]:
        """The public class, also for a user's subclass of it."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("torchpq."))

    def _keeps_dtype(self, name: str) -> bool:
        """Whether casting the module leaves this parameter or buffer as it is."""
        return False

    def _contents(self) -> dict[str, Tensor]:
        """State beyond the settings, the parameters and the persistent buffers."""
        return {}

    def _read_contents(self, state: StateReader, device: torch.device) -> dict[str, Any]:
        """Checks what ``_contents`` wrote, and returns the attributes that it stands for."""
        return {}

    # Settings.

    @classmethod
    def _setting_names(cls) -> list[str]:
        return list(inspect.signature(cls._kind()).parameters)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("k", "nprobe"):
            value = checked_int(name, value, 0 if name == "k" else 1)
        elif name == "commitment":
            if not 0 <= (value := float(value)) < math.inf:
                raise ValueError(f"commitment must be finite and at least 0, got {value}")
        elif name == "refine" and self.__dict__.get(name):  # the vectors are there
            value = checked_int(name, value, 1)
        elif name in _format.SETTINGS and name in self.__dict__:
            if value != self.__dict__[name]:
                raise AttributeError(f"{name} is fixed at construction; build a new module")
            return
        super().__setattr__(name, value)

    def train(self: Self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError("train(mode) takes a bool, as in nn.Module; fit(x) learns from data")
        return super().train(mode)

    def extra_repr(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings().items()]
        return ", ".join(settings + self._status())

    def _status(self) -> list[str]:
        size = sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))
        unit = min(max(size.bit_length() - 1, 0) // 10, 4)
        name = ("B", "KiB", "MiB", "GiB", "TiB")[unit]
        return [f"fitted={self._fitted}", f"size={size / 1024**unit:.4g} {name}"]

    # Changes.

    def _own_tensors(self) -> dict[str, Tensor]:
        everything = {**self._parameters, **self._buffers}
        return {name: tensor for name, tensor in everything.items() if tensor is not None}

    def _learned(self) -> dict[str, Tensor]:
        """The parameters and the persistent buffers."""
        hidden = self._non_persistent_buffers_set
        return {name: tensor for name, tensor in self._own_tensors().items() if name not in hidden}

    @contextmanager
    def _transaction(self) -> Iterator[list[Callable[[], Any]]]:
        """Restores every attribute on any exception, Ctrl-C included.

        Whoever writes into a tensor first appends the way back to the list that this yields.
        """
        tables: list[dict[str, Any]] = [self.__dict__, self._parameters, self._buffers]
        saved = [dict(table) for table in tables]
        undo: list[Callable[[], Any]] = []
        # What is made in inference mode could never be changed outside it. Leaving that mode turns
        # gradients on, so no_grad comes second.
        with torch.inference_mode(self._is_inference_only()), torch.no_grad():
            try:
                yield undo
            except BaseException:
                for step in reversed(undo):
                    step()
                for table, before in zip(tables, saved, strict=True):
                    table.update(before)
                raise

    @contextmanager
    def _relearning(self) -> Iterator[None]:
        """A transaction that also undoes writes to the learned tensors."""
        with self._transaction() as undo:
            undo += [partial(tensor.copy_, tensor.clone()) for tensor in self._learned().values()]
            yield

    def _is_inference_only(self) -> bool:
        return any(tensor.is_inference() for tensor in self._learned().values())

    def _set_fit(self, **learned: Tensor | None) -> None:
        """Copies into the named parameters and buffers, which an optimizer may hold."""
        with self._relearning():
            for name, value in learned.items():
                if value is not None:
                    getattr(self, name).copy_(value)
            self._fitted = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        kept = {
            id(held)
            for name, tensor in self._own_tensors().items()
            if self._keeps_dtype(name)
            for held in (tensor, tensor.grad)
        }

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in kept:
                target = fn(tensor.new_empty(0))
                if target.dtype != tensor.dtype:
                    return tensor.to(target.device)
            return fn(tensor)

        return super()._apply(convert, recurse)

    # The state dict.

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        header = _format.header(self._kind().__name__, self._settings(), self._fitted)
        destination.update({prefix + name: value for name, value in header.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._contents().items()})

    def _checked_state(self, state: StateReader, assign: bool) -> dict[str, Any]:
        """The attributes that ``state`` sets, apart from the learned tensors. Changes nothing."""
        kind = self._kind().__name__
        if (saved_kind := state.kind()) != kind:
            raise StateError(f"its kind is {saved_kind}, not {kind}")
        attributes: dict[str, Any] = {"_fitted": state.setting("fitted")}
        for name, own in self._settings().items():
            saved = state.setting(name)
            if name in ("k", "nprobe"):
                attributes[name] = state.integer(name, 0 if name == "k" else 1)
            elif saved != own:
                raise StateError(f"it has {name}={saved!r}, but this module has {name}={own!r}")
        for name, own in self._learned().items():
            exact = self._keeps_dtype(name) or not own.is_floating_point()
            saved = state.tensor(name, own.dtype if exact else None, own.shape)
            device = saved.device if assign else own.device
        return attributes | self._read_contents(state, device)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            missing_keys.extend(prefix + name for name in ("format_version", *self._learned()))
            return
        state = StateReader(state_dict, prefix)
        with self._relearning():
            try:
                assign = local_metadata.get("assign_to_params_buffers", False)
                attributes = self._checked_state(state, assign)
            except StateError as error:
                where = f" under {prefix[:-1]!r}" if prefix else ""
                error_msgs.append(f"The {self._kind().__name__} state{where} is refused: {error}")
                return
            consumed = {prefix + name for name in state.names_read - self._learned().keys()}
            rest = {key: value for key, value in state_dict.items() if key not in consumed}
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
            for name, value in attributes.items():
                setattr(self, name, value)
