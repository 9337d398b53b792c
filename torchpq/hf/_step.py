"""Where each token of a batch lies during one forward pass, worked out once for all layers.

A position counts padding, as transformers does. A slot does not: a sequence's real tokens have
slots 1, 2, 3 and so on, and all padding has slot 0. So the coded tokens are one range of slots,
whatever holes the mask has.

    slots       0 | 1 .. sinks | starts .. ends - 1 |
    positions     |  < first_exact                  | first_exact .. past - 1 | past ..
    read from     |  the sinks |  the codes         |  the window             | the call
"""

from functools import cached_property

import torch
from torch import Tensor

from torchpq.hf._attention import Call

_ARBITRARY = "a PQCache cannot serve an arbitrary mask, only a causal one with padding"
_CHANGED = (
    "the attention_mask of tokens in a PQCache has changed; pass the whole mask at every call, and "
    "mask no cached token but those at the end of a sequence"
)


class Step:
    def __init__(self, call: Call, was_real: Tensor | None, first_exact: int, sinks: int) -> None:
        """``was_real [B, past]`` is false for the padding among the cached tokens."""
        batch, _, self.new, _ = call.queries.shape
        self.mask, self.device = call.mask, call.queries.device
        self.past = 0 if was_real is None else was_real.size(1)
        self.first_exact, self.sinks = first_exact, sinks
        self.is_real = self._real_tokens().expand(batch, -1).clone()
        self.counts = self.is_real.cumsum(1)
        if was_real is not None:
            self._check_slots(was_real.to(self.device))

    def serves(self, call: Call, first_exact: int) -> bool:
        is_alike = call.queries.device == self.device and first_exact == self.first_exact
        return is_alike and call.mask is self.mask

    def _real_tokens(self) -> Tensor:
        total, mask = self.past + self.new, self.mask
        if mask is None:
            return torch.ones(total, dtype=torch.bool, device=self.device)
        if mask.dim() != 4 or mask.shape[2:] != (self.new, total):
            raise ValueError(
                f"the mask must have shape [B, 1, {self.new}, {total}], got {list(mask.shape)}"
            )
        if mask.dtype != torch.bool:  # to be added to the logits
            if not bool(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all()):
                raise NotImplementedError(_ARBITRARY)
            mask = mask == 0
        last = mask[:, :1, -1:]
        if mask.shape[1:3] != (1, 1):
            # What a padding token sees is of no account.
            differs = (mask != (last & self._causal(0))) & last[..., self.past :].mT
            if bool(differs.any()):
                raise NotImplementedError(_ARBITRARY)
        return last[:, 0, 0]

    def _check_slots(self, was_real: Tensor) -> None:
        keeps_slot = was_real & (was_real.cumsum(1) == self.counts[:, : self.past])
        holds = (keeps_slot | ~self.is_real[:, : self.past]).all()
        if self.new == 1 and holds.is_cuda:  # appending a token must not wait
            torch._assert_async(holds, _CHANGED)
        elif not bool(holds):
            raise ValueError(_CHANGED)

    def _causal(self, first: int) -> Tensor:
        """``[new, positions from first on]``"""
        positions = torch.arange(first, self.past + self.new, device=self.device)
        return positions <= positions[-self.new :, None]

    @cached_property
    def slots(self) -> Tensor:
        return self.counts * self.is_real

    @cached_property
    def sink_positions(self) -> Tensor:
        """``[B, sinks]``; one past the last position for those yet to come."""
        wanted = torch.arange(1, self.sinks + 1, device=self.device).repeat(len(self.counts), 1)
        return torch.searchsorted(self.counts, wanted)

    @cached_property
    def coded(self) -> tuple[Tensor, Tensor]:
        """The ``starts`` and ``ends`` of the slots that are read from codes."""
        ends = self.counts[:, self.first_exact - 1].clamp_min(self.sinks) + 1
        return torch.full_like(ends, self.sinks + 1), ends

    @cached_property
    def sees_exact(self) -> Tensor:
        """``[B, new, sinks + window + new]``. Padding sees itself, to keep its row finite."""
        recent = self.is_real[:, None, self.first_exact :] & self._causal(self.first_exact)
        recent[..., -self.new :].diagonal(dim1=1, dim2=2).fill_(True)
        sinks = (self.sink_positions < self.first_exact)[:, None].expand(-1, self.new, -1)
        return torch.cat([sinks, recent], 2)

    @cached_property
    def sees_all(self) -> Tensor:
        """``sees_exact`` and then slots 0 to ``first_exact``, with a dimension for the heads."""
        slots = torch.arange(self.first_exact + 1, device=self.device)
        starts, ends = (bound[:, None, None] for bound in self.coded)
        sees_coded = ((slots >= starts) & (slots < ends)).expand(-1, self.new, -1)
        return torch.cat([self.sees_exact, sees_coded], 2)[:, None]
