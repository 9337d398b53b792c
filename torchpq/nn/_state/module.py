"""The base of every torchpq module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from torchpq._arguments import is_distributed
from torchpq.nn._state import pickles
from torchpq.nn._state.changes import Transaction, tables_of, will_write
from torchpq.nn._state.checkpoint_keys import CheckpointKeys, StandIn
from torchpq.nn._state.format import VERSION, StateError, StateReader, finite, stored
from torchpq.nn._state.settings import Setting, declared_by

Self = TypeVar("Self", bound="Module")
KINDS: dict[str, type["Module"]] = {}


def public(kind: type[Self]) -> type[Self]:
    """Marks a class that states and pickles name, and whose constructor declares its settings."""
    kind.__module__ = "torchpq.nn"
    kind._KIND, kind._SETTINGS = kind, declared_by(kind)
    # A script checks no assignment, but refuses one to these.
    fixed = [
        name for name, it in kind._SETTINGS.items() if not (it.may_change(1) or it.is_optional)
    ]
    kind.__constants__ = [*kind.__constants__, *fixed]
    pickles.open_released(kind)
    KINDS[kind.__name__] = kind
    return kind


class Module(CheckpointKeys):
    _KIND: ClassVar[type["Module"]]  # the public class, also for a user's subclass of it
    _SETTINGS: ClassVar[dict[str, Setting]]
    __constants__: ClassVar[list[str]] = []

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Makes each setting among the constructor's ``locals()`` an attribute."""
        super().__init__()
        self._fitted = False
        for name, setting in self._SETTINGS.items():
            super().__setattr__(name, setting.checked(name, arguments[name]))

    def __init_subclass__(cls, **options: Any) -> None:
        """A user's ``__setstate__`` gets a whole ``__dict__``, as it would in any module."""
        super().__init_subclass__(**options)
        if (theirs := vars(cls).get("__setstate__")) is not None:
            cls.__setstate__ = lambda self, state: theirs(self, pickles.unpacked(self._KIND, state))  # type: ignore[method-assign, assignment]

    # What a subclass may define.

    def _keeps_dtype(self, name: str) -> bool:
        """Whether casting the module leaves this parameter or buffer as it is."""
        return False

    def _is_vital(self, name: str) -> bool:
        """Whether a state must hold this tensor, and finite. Others load as in PyTorch."""
        return self._keeps_dtype(name) or name == "codebook"

    def _content_keys(self) -> list[str]:
        """The keys of any state beyond the header, the parameters and the persistent buffers."""
        return []

    def _contents(self) -> dict[str, Tensor]:
        return {}

    def _implied_by(self, state: StateReader) -> dict[str, Tensor]:
        """The tensors that a state of an older format lacks."""
        return {}

    def _load_contents(self, state: StateReader, assign: bool) -> None:
        pass

    # Settings.

    def _settings(self) -> dict[str, Any]:
        """As the constructor takes them and a state holds them: less optional defaults."""
        values = {name: getattr(self, name) for name in self._SETTINGS}
        return {
            name: dict(value) if isinstance(value, Mapping) else value
            for name, value in values.items()
            if not self._SETTINGS[name].is_left_out(value)
        }

    def _plain_settings(self) -> dict[str, Any]:
        """As numbers and text."""
        kinds = self._SETTINGS
        return {
            name: kinds[name].as_text(value) if kinds[name].dtype == torch.uint8 else value
            for name, value in self._settings().items()
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if (setting := self._SETTINGS.get(name)) is not None and name in self.__dict__:
            own, value = self.__dict__[name], setting.checked(name, value)
            if value != own and (value is None or not setting.may_change(own)):
                raise AttributeError(f"{name} is fixed at construction; build a new module")
            if value != own and not setting.may_change(value):
                raise ValueError(f"{name} must be at least 1, got {value}")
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

    def _learned(self) -> dict[str, Tensor]:
        """The module's own parameters and persistent buffers."""
        hidden, own = self._non_persistent_buffers_set, {**self._parameters, **self._buffers}
        return {name: x for name, x in own.items() if x is not None and name not in hidden}

    def _was_made_in_inference(self) -> bool:
        return any(x.is_inference() for x in self._learned().values())

    def _editing(self) -> AbstractContextManager[None]:
        return Transaction(tables_of(self), self._was_made_in_inference())

    def _will_overwrite(self, name: str, tensor: Tensor) -> None:
        # Another process's codes would lose their meaning.
        is_shared = tensor.is_cpu and not is_distributed(tensor) and tensor.is_shared()
        if is_shared and self._keeps_dtype(name):
            tensor.data = tensor.clone().share_memory_()
        will_write(tensor)

    def _set_fit(self, **learned: Tensor | None) -> None:
        """Copies into the named parameters and buffers, which an optimizer may hold."""
        with self._editing():
            for name, value in learned.items():
                if value is not None:
                    self._will_overwrite(name, target := getattr(self, name))
                    target.copy_(_sharded_like(target, value) if is_distributed(target) else value)
            self._fitted = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        kept = [x for name, x in self._learned().items() if self._keeps_dtype(name)]
        kept_ids = {id(held) for tensor in kept for held in (tensor, tensor.grad)}
        return super()._apply(lambda x: uncast(fn, x) if id(x) in kept_ids else fn(x), recurse)

    # The state dict and pickles.

    def _other_keys(self) -> list[str]:
        """The keys of the state that are not parameters or buffers."""
        return ["format_version", "kind", *self._settings(), "fitted", *self._content_keys()]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "format_version"] = stored(VERSION)
        destination[prefix + "kind"] = stored(self._KIND.__name__, torch.uint8)
        for name, value in self._plain_settings().items():
            destination[prefix + name] = stored(value, self._SETTINGS[name].dtype)
        destination[prefix + "fitted"] = stored(self._fitted, torch.bool)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._contents().items()})

    def _load_header(self, state: StateReader) -> None:
        if (kind := state.kind()) != self._KIND.__name__:
            raise StateError(f"its kind is {kind}, not {self._KIND.__name__}")
        for name, setting in self._SETTINGS.items():
            own, saved = getattr(self, name), state.setting(name, setting)
            may_change = setting.may_change(own) and setting.may_change(saved)
            if saved != own and not (may_change or setting.follows_state):
                raise StateError(f"it has {name}={saved!r}, but this module has {name}={own!r}")
            super().__setattr__(name, own if saved == own else saved)
        self._fitted = bool(state.tensor("fitted", torch.bool, ()))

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
        if isinstance(state_dict.get(prefix + "format_version"), StandIn) or not any(
            key.startswith(prefix) for key in state_dict
        ):
            missing_keys.extend(prefix + name for name in ("format_version", *self._learned()))
            return
        state, others = StateReader(state_dict, prefix), self._other_keys()
        rest = {key: x for key, x in state_dict.items() if key.removeprefix(prefix) not in others}
        assign, errors = local_metadata.get("assign_to_params_buffers", False), list[str]()
        try:
            with self._editing():
                self._load_header(state)
                state.implied = self._implied_by(state)
                for name, own in self._learned().items():
                    if self._is_vital(name) or prefix + name in rest:
                        rest[prefix + name] = self._checked_tensor(state, name, own, assign)
                    if not assign:
                        self._will_overwrite(name, own)
                super()._load_from_state_dict(
                    rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, errors
                )
                if errors:
                    raise StateError(" ".join(errors))
                self._load_contents(state, assign)
        except StateError as error:
            where = f" under {prefix[:-1]!r}" if prefix else ""
            error_msgs.append(f"The {self._KIND.__name__} state{where} is refused: {error}")

    def _checked_tensor(self, state: StateReader, name: str, own: Tensor, assign: bool) -> Tensor:
        saved = state.like(name, own)
        if own.is_floating_point() and self._is_vital(name):
            follows_state = assign and not self._keeps_dtype(name)
            return finite(name, saved, saved.dtype if follows_state else own.dtype)
        return saved

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        with self._editing():  # PyTorch refuses an unexpected key only after it has loaded the rest
            for child in self.children():
                for value in child.state_dict(keep_vars=True).values():
                    will_write(value)
            return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        return pickles.packed(self, super().__getstate__())

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(pickles.unpacked(self._KIND, attributes))


def _sharded_like(target: Any, value: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, target.device_mesh, target.placements)


def uncast(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """``convert(tensor)``, less any change of dtype."""
    target = convert(tensor.new_empty(0))
    return convert(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)
