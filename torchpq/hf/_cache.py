"""A transformers cache that keeps most tokens as codes."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from torchpq._arguments import checked_int
from torchpq.hf._attention import Call, Pending
from torchpq.hf._cache_layer import CodedLayer
from torchpq.hf._step import Step
from torchpq.nn import KVCodec


class PQCache(Cache):
    """Keys and values as codes, for a model under ``set_attn_implementation("torchpq")``.

    Args:
        codec: From :func:`fit_kv_codec`, for this model. It is copied to any other device in use.
        sinks: How many of each sequence's first unpadded tokens stay as they are.
        window: How many of the last tokens stay as they are.
        max_length: The tokens to make room for at once, padding included. Beyond it, it grows.
    """

    def __init__(
        self, codec: KVCodec, sinks: int = 4, window: int = 64, max_length: int | None = None
    ) -> None:
        if not isinstance(codec, KVCodec):
            raise TypeError(
                f"codec must be a KVCodec from fit_kv_codec, got {type(codec).__name__}"
            )
        if not codec._fitted:
            raise ValueError("codec is not fitted; call fit_kv_codec, or load a state dict")
        sinks, window = checked_int("sinks", sinks, 0), checked_int("window", window, 0)
        max_length = None if max_length is None else checked_int("max_length", max_length, 1)
        layers = [CodedLayer(number, sinks, window, max_length) for number in range(codec.layers)]
        super().__init__(layers=layers)
        self._codec, self._moved_codecs = codec, dict[torch.device, KVCodec]()
        self._is_real: Tensor | None = None  # [B, length], false for padding
        self._step: Step | None = None  # only during a forward pass

    @property
    def nbytes(self) -> int:
        """The memory held, with spare room and without the codec."""
        padding = 0 if self._is_real is None else self._is_real.untyped_storage().nbytes()
        return padding + sum(layer.nbytes for layer in self.layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Pending, Pending]:
        pending = Pending(key_states, value_states, partial(self._attend, layer_idx))
        return pending, pending

    def _attend(self, number: int, call: Call) -> Tensor:
        self._check(number, call)
        layer, step = self.layers[number], self._step
        if number == 0 or step is None or not step.serves(call, layer.first_exact):
            step = self._step = Step(call, self._is_real, layer.first_exact, layer.sinks)
        output = layer.attend_and_append(call, step, self._codec_on(step.device))
        if layer is self.layers[-1]:
            self._is_real, self._step = step.is_real, None
        return output

    def _check(self, number: int, call: Call) -> None:
        codec, (batch, heads, _, key_dim) = self._codec, call.keys.shape
        fitted = codec.layers, codec.heads, codec.key_dim, codec.value_dim
        given = call.module.config.num_hidden_layers, heads, key_dim, call.values.size(3)
        if given != fitted:
            shape = "{} layers of {} heads, with keys {} and values {} wide".format
            raise ValueError(
                f"the codec is for {shape(*fitted)}, but the model has {shape(*given)}"
            )
        held, length = (batch, 0) if self._is_real is None else self._is_real.shape
        if self.layers[number].length != length:
            raise RuntimeError(
                f"layer {number} of the PQCache is ahead, as an earlier call failed or layers "
                "share their keys; crop(0) takes a failed call back"
            )
        if batch != held:
            raise ValueError(f"the PQCache holds {held} sequences, but the call has {batch}")

    def _codec_on(self, device: torch.device) -> KVCodec:
        if self._codec.key_codebook.device == device:
            return self._codec
        if device not in self._moved_codecs:
            self._moved_codecs[device] = copy.deepcopy(self._codec).to(device)
        return self._moved_codecs[device]

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last ``-n`` tokens, or keeps the first ``n > 0``. Coded tokens stay coded."""
        count = checked_int("tokens_to_remove", tokens_to_remove, -(2**63))
        is_real = None if self._is_real is None else self._is_real[:, : count or None]
        if is_real is None or is_real.size(1) == 0:
            return self.reset()
        self._is_real, self._step = is_real, None
        for layer in self.layers:
            layer.truncate(is_real.size(1))

    def reset(self) -> None:
        super().reset()
        self._is_real = self._step = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._is_real is not None:
            self._is_real = self._is_real.index_select(0, beam_idx.to(self._is_real.device))
            for layer in self.layers:
                layer.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._is_real is not None:
            self.reorder_cache(
                torch.arange(len(self._is_real), device=self._is_real.device)[indices]
            )

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._is_real is not None:
            self.reorder_cache(torch.arange(len(self._is_real)).repeat_interleave(repeats))
