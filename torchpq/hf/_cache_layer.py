"""One layer of a ``PQCache``. ``_step.py`` draws where its tokens lie."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from torchpq._arguments import as_floats
from torchpq.hf._attention import Call
from torchpq.hf._step import Step
from torchpq.nn import KVCodec
from torchpq.nn._autograd import is_tracked

# More new tokens than this repay decoding the layer, for dense attention.
MOST_TOKENS_OVER_CODES = 32
_GROWTH = 1.25


class CodedLayer(CacheLayerMixin):
    """Tokens are encoded a window at a time, before the first of them leaves it."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, number: int, sinks: int, window: int, max_length: int | None) -> None:
        super().__init__()
        self.number, self.sinks, self.window, self.max_length = number, sinks, window, max_length
        self.reset()

    def reset(self) -> None:
        self.first_exact = self.encoded = self.length = 0  # positions, in ascending order
        # Each holds the keys' tensor and the values', [B, heads, tokens, ...].
        self.sink_states: list[Tensor] = []
        self.recent: list[Tensor] = []
        self.codes: list[Tensor] = []
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        states = key_states, value_states
        self.sink_states = [x.new_zeros(*x.shape[:2], self.sinks, x.size(3)) for x in states]
        self.recent = [x.new_empty(*x.shape[:2], 0, x.size(3)) for x in states]
        self.is_initialized = True

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a layer of a PQCache is updated through the cache")

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    @property
    def nbytes(self) -> int:
        return sum(
            x.untyped_storage().nbytes() for x in self.sink_states + self.recent + self.codes
        )

    def truncate(self, length: int) -> None:
        self.length, self.encoded = length, min(self.encoded, length)
        self.first_exact = min(self.first_exact, length)
        self.recent = [x[:, :, : length - self.first_exact] for x in self.recent]

    def select(self, sequences: Tensor) -> None:
        for pair in (self.sink_states, self.recent, self.codes):
            pair[:] = [x.index_select(0, sequences.to(x.device)) for x in pair]

    def attend_and_append(self, call: Call, step: Step, codec: KVCodec) -> Tensor:
        if self.length == 0:
            self.reset()
            self.lazy_initialization(call.keys, call.values)
        parts = zip(self.sink_states, self.recent, (call.keys, call.values), strict=True)
        exact = [torch.cat(part, 2) for part in parts]
        recent = [x[:, :, self.sinks :] for x in exact]
        if self.first_exact == 0:
            output = call.stock(recent[0], recent[1], call.mask)
        else:
            attend = self._over_codes if step.new <= MOST_TOKENS_OVER_CODES else self._decoding
            output = attend(call, step, codec, *exact)
            if is_tracked([call.queries, *exact]):
                output = _RefusingGradients.apply(output.detach(), call.queries, *exact)
        self._append(step, codec, recent)
        return output

    def _over_codes(
        self, call: Call, step: Step, codec: KVCodec, keys: Tensor, values: Tensor
    ) -> Tensor:
        output = torch.ops.torchpq._attend_to_cache(
            as_floats("queries", call.queries),
            *self.codes,
            codec.key_codebook[self.number],
            codec.value_codebook[self.number],
            *step.coded,
            codec.key_basis[self.number],
            codec.value_basis[self.number],
            as_floats("keys", keys),
            as_floats("values", values),
            step.sees_exact,
            call.scale,
        )
        return output.to(values.dtype)

    def _decoding(
        self, call: Call, step: Step, codec: KVCodec, keys: Tensor, values: Tensor
    ) -> Tensor:
        decoded = codec.decode(self.number, *(x[:, :, : self.first_exact + 1] for x in self.codes))
        keys, values = (
            torch.cat([x, rest.to(x.dtype)], 2)
            for x, rest in zip((keys, values), decoded, strict=True)
        )
        return call.stock(keys, values, step.sees_all)

    def _append(self, step: Step, codec: KVCodec, recent: list[Tensor]) -> None:
        length = self.length + step.new
        first_exact = max(self.first_exact, length - self.window)
        if first_exact > self.encoded:
            self._encode(step, codec, [x[:, :, self.encoded - self.first_exact :] for x in recent])
        window = [x[:, :, first_exact - self.first_exact :] for x in recent]
        # A view would keep all of a long call's tokens alive.
        self.recent = window if step.new == 1 else [x.clone() for x in window]
        self.first_exact, self.length = first_exact, length

    def _encode(self, step: Step, codec: KVCodec, states: list[Tensor]) -> None:
        """Files ``states``, the tokens from position ``encoded`` on, as codes and as sinks."""
        count = states[0].size(2)
        fresh = codec.encode(self.number, states[0], states[1])
        self._reserve(fresh, self.encoded + count)
        slots = step.slots[:, None, self.encoded :, None]
        for codes, new in zip(self.codes, fresh, strict=True):
            codes.scatter_(2, slots.expand_as(new), new)
        places = step.sink_positions[:, None, :, None] - self.encoded
        self.sink_states = [
            x.take_along_dim(places.clamp(0, count - 1), 2).where(places >= 0, old)
            for x, old in zip(states, self.sink_states, strict=True)
        ]
        self.encoded += count

    def _reserve(self, like: tuple[Tensor, Tensor], tokens: int) -> None:
        needed = max(tokens, self.sinks) + 1  # slot 0 is the padding's
        if self.codes and needed <= self.codes[0].size(2):
            return
        is_planned = self.max_length is not None and tokens <= self.max_length
        room = max(needed, (self.max_length or 0) + 1) if is_planned else int(needed * _GROWTH)
        grown = [x.new_zeros(*x.shape[:2], room, x.size(3)) for x in like]
        for new, old in zip(grown, self.codes, strict=False):
            new[:, :, : old.size(2)] = old
        self.codes = grown


class _RefusingGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise NotImplementedError("a PQCache gives no gradients once it holds coded tokens")
