"""One index over several processes."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpq._arguments import (
    Array,
    as_array,
    as_id_set,
    as_ids,
    as_tensor,
    checked_int,
    is_distributed,
)
from torchpq._kmeans import seeded
from torchpq.distributed._exchange import Message, exchange, gathered
from torchpq.nn import _fitting
from torchpq.nn._indexes.shard import Shard
from torchpq.nn._indexes.vector_index import VectorIndex


def _of_the_shard(name: str) -> property:
    return property(
        lambda self: getattr(self.index, name), lambda self, value: setattr(self.index, name, value)
    )


class ShardedIndex(nn.Module):
    """Holds a part of the vectors on each rank of ``group``, and searches them all.

    Every method, ``ntotal`` and ``ids`` are collective: all ranks call them, each with its own
    arguments, which may be empty. A call that fails on one rank raises on all and changes nothing.
    Backward needs no communication.

    Args:
        index: This rank's shard, with the same settings on every rank. Its state dict is the shard.
    """

    __module__ = "torchpq.distributed"  # where pickles look for it

    k = _of_the_shard("k")
    nprobe = _of_the_shard("nprobe")

    def __init__(self, index: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__()
        if not isinstance(index, VectorIndex):
            raise TypeError(f"index must be a torchpq index, got {type(index).__name__}")
        self.index: Any = index
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedIndex":
        """The copy belongs to the same process group."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.group)] = self.group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @property
    def ntotal(self) -> int:
        """The number of vectors on all ranks."""
        return sum(gathered(lambda: self.index.ntotal, self.group))

    @property
    def ids(self) -> Tensor:
        """The ids on all ranks, in rank order."""
        return torch.cat([it["ids"] for it in self._exchange(lambda: {"ids": self.index.ids})])

    def contains(self, ids: Array) -> Tensor:
        """Whether any rank holds each of ``ids``."""
        calls = self._exchange(lambda: {"ids": as_ids("ids", ids, self._device)})
        replies = self._exchange(lambda: [{"held": self.index.contains(it["ids"])} for it in calls])
        return torch.stack([reply["held"] for reply in replies]).any(0)

    def fit(self, x: Any, *, seed: int = 0, progress: bool | None = None) -> "ShardedIndex":
        """Learns one quantizer, on the first rank, from a sample of all ranks' ``x [N, dim]``."""
        index, shard, rank = self.index, Shard(self.index), dist.get_rank(self.group)
        self._check_settings()
        x = (
            as_array("x", x) if is_distributed(x) else x
        )  # collective, so not where a rank may skip it
        counts = gathered(lambda: len(shard.training_rows(x)), self.group)

        def send_sample() -> list[Message]:
            share = math.ceil(shard.sample_size() * counts[rank] / max(1, sum(counts)))
            messages: list[Message] = [{} for _ in counts]
            if share > 0:
                chosen = _fitting.choose(counts[rank], share, seeded(seed))
                messages[0]["x"] = _fitting.read_sample(
                    shard.training_rows(x), chosen, self._device, progress
                )
            return messages

        samples = [message["x"] for message in self._exchange(send_sample) if message]

        def learn() -> Message:
            if rank > 0:
                return {}
            sample = torch.cat([torch.empty(0, index.dim, device=self._device), *samples])
            index.fit(sample, seed=seed, progress=progress)
            return shard.learned()

        shard.set_fit(**self._exchange(learn)[0])
        return self

    def add(self, x: Array, ids: Array | None = None, replace: bool = False) -> Tensor:
        """Stores ``x`` on this rank and returns its ids, which are distinct over all ranks.

        Automatic ids are handed out in rank order. ``replace`` also reaches other ranks' vectors.
        """
        index, shard, rank = self.index, Shard(self.index), dist.get_rank(self.group)
        x = as_array("x", x) if is_distributed(x) else x

        def announce() -> Message:
            count = math.prod(as_array("x", x).shape[:-1])
            own = {} if ids is None else {"ids": as_ids("ids", ids, self._device).flatten()}
            return own | {"sizes": torch.tensor([count, shard.largest_id])}

        calls = self._exchange(announce)
        counts, largest_ids = torch.stack([call["sizes"] for call in calls]).T.tolist()
        given = torch.cat([call.get("ids", call["sizes"][:0]) for call in calls])
        before = sum(counts[other] for other in range(rank) if "ids" not in calls[other])
        first = max(largest_ids + ([int(given.max())] if len(given) else [])) + 1 + before
        stored: list[Tensor] = []

        def store() -> Message:
            # Every rank's ids are held against this shard, which gives up those that they replace.
            shard.give_up(given, replace)
            stored.append(index.add(x, first + torch.arange(counts[rank]) if ids is None else ids))
            return {}

        with shard.editing():
            self._exchange(store)
        return stored[0]

    def remove(self, ids: Array) -> int:
        """Removes the ids that any rank names, and returns how many vectors went in all."""
        calls = self._exchange(lambda: {"ids": as_id_set("ids", ids, self._device).flatten()})
        named = torch.cat([call["ids"] for call in calls])
        with Shard(self.index).editing():
            return sum(gathered(lambda: self.index.remove(named), self.group))

    def reset(self) -> None:
        """Empties the index and restarts automatic ids at 0. The fit is kept."""
        self.index.reset()

    def shrink(self) -> None:
        """Gives back the spare memory of this rank's shard."""
        self.index.shrink()

    def reconstruct(self, ids: Array, refined: bool = False) -> Tensor:
        """The vectors of ``ids``, from whichever rank holds them, with no gradient."""
        index = self.index

        def ask() -> Message:
            return {"ids": as_ids("ids", ids, self._device), "refined": torch.tensor(bool(refined))}

        def reply(call: Message) -> Message:
            held = index.contains(call["ids"])
            vectors = index.reconstruct(call["ids"].masked_fill(~held, -1), bool(call["refined"]))
            return {"held": held, "vectors": vectors}

        calls = self._exchange(ask)
        replies = self._exchange(lambda: [reply(call) for call in calls])
        asked = calls[dist.get_rank(self.group)]["ids"]
        absent = asked[~torch.stack([r["held"] for r in replies]).any(0) & (asked != -1)]

        def check() -> Message:
            if absent.numel() > 0:
                raise ValueError(f"id {int(absent[0])} is not in the index")
            return {}

        self._exchange(check)
        vectors = torch.stack([r["vectors"] for r in replies])
        return vectors.sum(0, dtype=vectors.dtype)

    def forward(
        self,
        queries: Tensor,
        k: int | None = None,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What one index of all the vectors gives for this rank's queries, up to ties."""
        shard, count = Shard(self.index), self.index.k if k is None else k
        for_gradient = shard.is_tracked(queries)

        def ask() -> Message:
            given = {"queries": queries, "allow": allow, "exclude": exclude}
            tensors = {name: as_tensor(name, x) for name, x in given.items() if x is not None}
            return tensors | {"options": torch.tensor([checked_int("k", count, 0), for_gradient])}

        def answer(call: Message) -> Message:
            wanted, is_tracked = call.pop("options").tolist()
            return shard.answer(wanted, is_tracked, **call)

        calls = self._exchange(ask)
        answers = self._exchange(lambda: [answer(call) for call in calls])
        return shard.merge(answers, as_tensor("queries", queries).to(shard.device), count)

    def _check_settings(self) -> None:
        settings = gathered(lambda: Shard(self.index).settings, self.group)
        for rank, theirs in enumerate(settings):
            if theirs != settings[0]:
                raise ValueError(
                    f"every rank's index must have the same settings, but rank 0 has {settings[0]} "
                    f"and rank {rank} has {theirs}"
                )

    @property
    def _device(self) -> torch.device:
        return Shard(self.index).device

    def _exchange(self, write: Callable[[], Message | Sequence[Message]]) -> list[Message]:
        return exchange(write, self._device, self.group)
