"""Runs a model on text, for its keys and values and for how the loss depends on them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

from torchpq._arguments import as_ids
from torchpq.hf._attention import NAME, Call, Pending

ROTARY_PIECE = 512  # tokens
SINKS = 4
WINDOW = 64


@dataclass
class Piece:
    tokens: Tensor
    first_position: int


def _texts(input_ids: Any, vocabulary: int, device: torch.device) -> list[Tensor]:
    is_ragged = isinstance(input_ids, list | tuple) and len(input_ids) > 0
    is_ragged = is_ragged and hasattr(input_ids[0], "__len__")
    given = [as_ids("input_ids", ids, device) for ids in (input_ids if is_ragged else [input_ids])]
    for ids in given:
        if ids.dim() not in (1, 2):
            raise ValueError(f"input_ids must have shape [T] or [N, T], got {list(ids.shape)}")
        if bool(((ids < 0) | (ids >= vocabulary)).any()):
            raise ValueError(f"input_ids must be 0 to {vocabulary - 1}, the model's vocabulary")
    return [text for ids in given for text in torch.atleast_2d(ids)]


def pieces(model: Any, input_ids: Any, max_length: int | None) -> list[Piece]:
    """Rotary keys turn with their position, so short pieces are spread over all positions."""
    config = model.config.get_text_config()
    is_rotary = bool(getattr(config, "rope_parameters", None))
    positions = max_length or config.max_position_embeddings
    size = min(ROTARY_PIECE if is_rotary else config.max_position_embeddings, positions)
    texts = _texts(input_ids, config.vocab_size, model.device)
    parts = [part for text in texts for part in text.split(size) if len(part) > 2 * SINKS]
    spacing = (positions - size) / max(len(parts) - 1, 1) if is_rotary else 0
    return [Piece(part, int(number * spacing)) for number, part in enumerate(parts)]


class _Recorder(DynamicCache):
    """Adds zeros to keys and values where a ``PQCache`` would read codes, for their gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.states: list[Tensor] = []  # the keys and values of each layer in turn
        self.errors: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        pending = Pending(keys, values, partial(self._attend, layer))
        return pending, pending

    def _attend(self, layer: int, call: Call) -> Tensor:
        if 2 * layer != len(self.states):
            raise NotImplementedError("a PQCache cannot serve layers that share or lack keys")
        states = call.keys, call.values
        errors = [torch.zeros_like(x, requires_grad=True) for x in states]
        self.states += [x.detach() for x in states]
        self.errors += errors
        positions = torch.arange(call.keys.size(2), device=call.keys.device)
        ages = positions[:, None] - positions
        is_coded = (ages > min(WINDOW, len(positions) // 4)) & (positions >= SINKS)
        keys, values = (torch.cat([x, x + e], 2) for x, e in zip(states, errors, strict=True))
        mask = torch.cat([(ages >= 0) & ~is_coded, is_coded], 1)[None, None]
        if keys.is_cuda:
            return checkpoint(_attend_repeatably, call, keys, values, mask, use_reentrant=False)
        return call.stock(keys, values, mask)


def _attend_repeatably(call: Call, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """A GPU's fused kernels sum their gradients in no fixed order. The plain one holds all its
    weights, so backward computes them again, a layer at a time."""
    with sdpa_kernel(SDPBackend.MATH):
        return call.stock(keys, values, mask)


@contextmanager
def recording(model: Any) -> Iterator[None]:
    """Leaves the model as it was."""
    implementation = model.config._attn_implementation
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval().set_attn_implementation(NAME)
        yield
    finally:
        model.set_attn_implementation(implementation)
        for module, mode in modes.items():
            module.training = mode


@torch.enable_grad()
def record(model: Any, piece: Piece) -> list[tuple[Tensor, Tensor]]:
    """States ``[heads, tokens, width]`` and their gradients: each layer's keys, then values."""
    tokens, recorder = piece.tokens[None].clone(), _Recorder()
    positions = torch.arange(tokens.size(1), device=tokens.device)[None] + piece.first_position
    # transformers renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits = model(tokens, position_ids=positions, use_cache=True, **{name: recorder}).logits
    # A mean's gradients would vanish in float16.
    loss = cross_entropy(logits[0, :-1].float(), tokens[0, 1:].to(logits.device), reduction="sum")
    if not bool(loss.isfinite()):
        raise ValueError("the model's loss on input_ids is not finite")
    pairs = zip(recorder.states, torch.autograd.grad(loss, recorder.errors), strict=True)
    return [(x[0, :, SINKS:], gradient[0, :, SINKS:].nan_to_num(0, 0, 0)) for x, gradient in pairs]
