"""``save_pretrained`` and ``from_pretrained``, through transformers' registry of quantizers.

transformers loads tensors by name into parameters and buffers, and a torchpq state has other keys.
So while it loads, a receiver with a buffer for each takes the module's place.
"""

from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchpq.distributed import ShardedIndex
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
    if not places:
        raise ValueError("the model holds no torchpq module; call prepare after putting them in")
    modules = [
        {
            "names": names,
            "kind": module._KIND.__name__,
            "class": _class_name(module),
            "settings": module._settings(),
        }
        for module, names in places.items()
    ]
    base = "" if model.base_model is model else model.base_model_prefix + "."
    model.config.quantization_config = Config(modules, base)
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

    def _names_in(self, model: Any, names: list[str]) -> list[str]:
        """The saved names as this model has them, with or without a head. Others are left out."""
        saved_base = self.quantization_config.base
        base = "" if model.base_model is model else model.base_model_prefix + "."
        if not (saved_base and base):
            names = [
                base + name.removeprefix(saved_base)
                for name in names
                if name.startswith(saved_base)
            ]
        parents = dict(model.named_modules(remove_duplicate=False))
        return [name for name in names if name.rpartition(".")[0] in parents]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """What lets a tensor have another shape than the buffer that receives it."""
        return isinstance(model.get_submodule(param_name.rpartition(".")[0]), Receiver)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _module_for(model: nn.Module, name: str, saved: dict[str, Any]) -> Module:
    """The module that the model's constructor built if it is of the user's class, or a new one."""
    parent, _, own_name = name.rpartition(".")
    built = getattr(model.get_submodule(parent), own_name, None)
    if saved["class"] != saved["kind"]:
        if not isinstance(built, Module) or _class_name(built) != saved["class"]:
            raise ValueError(
                f"{name} was a {saved['class']}, a subclass of {saved['kind']}, so the model's "
                "constructor must build it"
            )
        return built
    if saved["kind"] not in KINDS:
        raise ValueError(f"{name} is a {saved['kind']}, which this torchpq lacks; upgrade torchpq")
    if isinstance(built, Module) and built._settings() == saved["settings"]:
        return built
    with torch.device("meta"):
        return KINDS[saved["kind"]](**saved["settings"])


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(parent), own_name, module)
