"""``save_pretrained`` and ``from_pretrained``, through transformers' registry of quantizers.

transformers loads tensors by name into parameters and buffers, and a torchpq state has other keys.
So while it loads, a receiver with a buffer for each takes the module's place.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchpq.distributed import ShardedIndex
from torchpq.nn._state.format import StateError, StateReader
from torchpq.nn._state.module import KINDS, Module

Model = TypeVar("Model", bound=PreTrainedModel)
METHOD = "torchpq"


def prepare(model: Model) -> Model:
    """Notes the torchpq modules of ``model`` in its config, for ``save_pretrained`` to write.

    Call it after the last module has been put in. It returns ``model``.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    other = getattr(model.config, "quantization_config", None)
    if other is not None and (method := dict(other).get("quant_method")) != METHOD:
        raise ValueError(f"the model has a quantization_config of {method}, and can hold only one")
    places = _places(model)
    if not places and other is None:
        raise ValueError("the model holds no torchpq module; call prepare after putting them in")
    if not places:  # they have been taken out again
        del model.config.quantization_config
        return model
    modules = [
        {
            "names": [(name, _class_name(_parent(model, name))) for name in names],
            "kind": module._KIND.__name__,
            "class": _class_name(module),
            "settings": module._plain_settings(),
        }
        for module, names in places.items()
    ]
    base = "" if model.base_model is model else model.base_model_prefix + "."
    model.config.quantization_config = Config(modules, base).to_dict()
    _drop_lost_ties(model)
    # A module with several names is saved under its first.
    repeats = {
        f"{name}.{key}"
        for module, names in places.items()
        for name in names[1:]
        for key in module.state_dict()
    }
    model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *repeats}
    return model


def _places(model: nn.Module) -> dict[Module, list[str]]:
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ShardedIndex):
            raise ValueError(f"{name} is a ShardedIndex; save it with torchpq.distributed.save")
        if isinstance(module, Module):
            places[module].append(name)
    return places


def _class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _drop_lost_ties(model: nn.Module) -> None:
    """A ``PQEmbedding`` has no weight that an output layer could be tied to."""
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel):
            weights = {
                f"{name}.weight"
                for module, names in _places(owner).items()
                for name in names
                if "weight" not in module._parameters
            }
            for table in ("_tied_weights_keys", "all_tied_weights_keys"):
                if ties := getattr(owner, table, None):
                    setattr(owner, table, {a: b for a, b in ties.items() if not {a, b} & weights})


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    def __init__(self, modules: list[dict[str, Any]], base: str, **_: Any) -> None:
        self.quant_method: Any = METHOD
        self.modules = modules
        self.base = base  # the prefix of the base model, if the saved one had a head


class Receiver(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, x in module.state_dict(keep_vars=True).items():
            if isinstance(x, nn.Parameter) and "." not in name:
                self.register_parameter(name, x)
            elif "." not in name:
                self.register_buffer(name, x.to("meta"))
        self._modules.update(
            {name: child for name, child in module.named_children() if child.state_dict()}
        )
        if not hasattr(self, "weight"):  # some models initialise an embedding's by name
            self.weight = torch.empty(0, 0, device="cpu")

    def received(self) -> dict[str, torch.Tensor]:
        """Without what transformers made up for a key that the files lack."""
        state = self.state_dict(keep_vars=True)
        return {
            key: x for key, x in state.items() if "." in key or hasattr(x, "_is_hf_initialized")
        }


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # it only loads
    quantization_config: Config

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.places: dict[Module, list[str]] = {}
        for saved in self.quantization_config.modules:
            if names := self._names_in(model, saved["names"]):
                self.places[module := _module_for(model, names[0], saved)] = names
                for name in names:
                    _put(model, name, module)
        for module, names in _places(model).items():
            if module not in self.places:
                raise ValueError(f"the checkpoint holds no torchpq module for {names[0]}")
        _drop_lost_ties(model)
        for module, names in self.places.items():
            for name in names:
                _put(model, name, Receiver(module if name == names[0] else nn.Module()))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for module, names in self.places.items():
            receiver = model.get_submodule(names[0])
            try:
                module.load_state_dict(receiver.received(), assign=True)
            except RuntimeError as error:
                raise RuntimeError(f"{names[0]} cannot be loaded: {error}") from error
            for name in names:
                _put(model, name, module.train(receiver.training))
        # transformers would refuse to cast or train a model that it takes for quantized.
        del model.hf_quantizer, model.quantization_method, model.config.quantization_config
        model.is_quantized = False
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                vars(part.config).pop("_is_quantized", None)
        if self.places:
            prepare(model)

    def _names_in(self, model: Any, parents: list[tuple[str, str]]) -> list[str]:
        """The saved names as this model has them, less those in a head that it lacks."""
        saved_base, names = self.quantization_config.base, []
        base = "" if model.base_model is model else model.base_model_prefix + "."
        has_same_head = model.config.architectures == [_class_name(model)]
        modules = dict(model.named_modules(remove_duplicate=False))
        for saved, parent_class in parents:
            in_base = saved.startswith(saved_base)
            name = base + saved.removeprefix(saved_base) if in_base else saved
            parent = modules.get(name.rpartition(".")[0])
            if parent is not None and _class_name(parent) == parent_class:
                names.append(name)
            elif parent is model and base:  # another head, which may have a use for it
                names += [name] * hasattr(model, name)
            elif in_base or has_same_head:
                raise ValueError(
                    f"{saved} lay in a {parent_class}, so the model's constructor must build that"
                )
        return names

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """What lets a tensor have another shape than the buffer that receives it."""
        return isinstance(_parent(model, param_name), Receiver)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _module_for(model: nn.Module, name: str, saved: dict[str, Any]) -> Module:
    """The module that the model's constructor built if it is of the user's class, or a new one."""
    built = getattr(_parent(model, name), name.rpartition(".")[2], None)
    if saved["class"] != saved["kind"]:
        if not isinstance(built, Module) or _class_name(built) != saved["class"]:
            raise ValueError(
                f"{name} was a {saved['class']}, a subclass of {saved['kind']}, so the model's "
                "constructor must build it"
            )
        return built
    if saved["kind"] not in KINDS:
        raise ValueError(f"{name} is a {saved['kind']}, which this torchpq lacks; upgrade torchpq")
    with torch.device("meta"):
        module = KINDS[saved["kind"]](**saved["settings"])
    if isinstance(built, Module) and built._KIND is module._KIND:
        with suppress(StateError):
            built._load_header(StateReader(module.state_dict(), ""))
            return built
    return module


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    setattr(_parent(model, name), name.rpartition(".")[2], module)


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])
