"""Shows ``torch.distributed.checkpoint`` the keys of a state that are no parameters or buffers.

It looks each key up with ``getattr``, after any detour that ``_fqn_modifiers`` names. And it
restores a wrapper's prefix, or broadcasts, only for the keys that ``named_buffers`` yields. Anybody
else who calls that expects real buffers, and real ones would be broadcast by DDP at every step.
"""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

_CALLER = "torch.distributed.checkpoint.state_dict"


class StandIn:
    """Stands for a key's value, and has one for any other key."""

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        return StandIn()


class CheckpointKeys(nn.Module):
    _stand_in = StandIn()

    def _other_keys(self) -> list[str]:
        raise NotImplementedError

    def _fqn_modifiers(self) -> dict[str, str]:
        return dict.fromkeys(self._other_keys(), "_stand_in")

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        buffers = super().named_buffers(prefix, recurse, remove_duplicate)
        if recurse or sys._getframe(1).f_globals.get("__name__") != _CALLER:
            return buffers
        return chain(buffers, ((key, StandIn()) for key in self._other_keys()))
