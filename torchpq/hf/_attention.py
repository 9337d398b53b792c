"""The ``"torchpq"`` attention: transformers' ``"sdpa"``, unless the cache attends by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "torchpq"

# Arguments of an attention function that change its result. "sdpa" may pass over the first kind.
_NEVER_SERVED = {"softcap": "a soft cap on logits", "s_aux": "learned attention sinks"}
_NOT_OVER_CODES = {
    "sliding_window": "a sliding window",
    "position_bias": "a position bias",
    "dropout": "attention dropout; call model.eval()",
    "output_attentions": "output_attentions",
}


@dataclass
class Call:
    """What a model asks of its attention. Tensors are ``[B, heads, tokens, width]``."""

    module: Any  # the model's attention layer
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    scale: float

    def stock(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        arguments = self.module, self.queries, keys, values, mask
        return sdpa_attention_forward(*arguments, scaling=self.scale)[0].transpose(1, 2)


class Pending:
    """What a cache's ``update`` returns for keys and values, as only attention sees the mask.

    It refuses to be used as a tensor, so no other attention can overlook the cached tokens.
    """

    def __init__(self, keys: Tensor, values: Tensor, attend: Callable[[Call], Tensor]) -> None:
        self.keys, self.values, self.attend = keys, values, attend

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f'a PQCache needs model.set_attn_implementation("{NAME}"), and a model that hands its '
            "cached keys and values straight to that attention"
        )

    __getattr__ = __getitem__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated]


def _check_options(options: dict[str, Any], unserved: dict[str, str], by: str) -> None:
    for name, what in unserved.items():
        if isinstance(value := options.get(name), Tensor) or value:
            raise NotImplementedError(f"{by} cannot serve {what}")


def _check_model(module: nn.Module, options: dict[str, Any]) -> None:
    _check_options(options, _NOT_OVER_CODES, "a PQCache")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise NotImplementedError(
            "a PQCache cannot serve cross-attention or bidirectional attention"
        )
    kinds = set(getattr(module.config, "layer_types", None) or ()) - {"full_attention"}
    if kinds:
        raise NotImplementedError(f"a PQCache cannot serve layers of {', '.join(sorted(kinds))}")


def attention(
    module: nn.Module, queries: Tensor, keys: Any, values: Any, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    _check_options(options, _NEVER_SERVED, f'the "{NAME}" attention')
    if not isinstance(keys, Pending):
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)
    _check_model(module, options)
    scale = options.get("scaling")
    scale = queries.size(-1) ** -0.5 if scale is None else scale
    output = keys.attend(Call(module, queries, keys.keys, keys.values, mask, scale))
    return output.transpose(1, 2).contiguous(), None


def make_mask(**arguments: Any) -> Tensor | None:
    """To learn that a step's mask could be left out, transformers would wait for the GPU."""
    if arguments["q_length"] == 1 and arguments.get("attention_mask") is not None:
        arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
