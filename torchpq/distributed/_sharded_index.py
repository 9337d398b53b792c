"""One index over several processes."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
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


def _whole(values: Any) -> Any:
    """Gathering a DTensor is collective, so it cannot be left to a step that a rank may skip."""
    if not isinstance(values, Mapping):
        return values
    return {key: as_array(key, x) if is_distributed(x) else x for key, x in values.items()}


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
        """Learns one quantizer, on the first rank, from a sample of all ranks' ``x [N, dim]``.

        ``seed`` and ``progress`` are as in the index's ``fit``.
        """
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

    def add(
        self,
        x: Array,
        ids: Array | None = None,
        replace: bool = False,
        fields: dict[str, Array] | None = None,
    ) -> Tensor:
        """Stores ``x`` on this rank and returns its ids, which are distinct over all ranks.

        Automatic ids are handed out in rank order. ``replace`` also reaches other ranks' vectors.
        ``fields`` is as in the index's ``add``.
        """
        index, shard, rank = self.index, Shard(self.index), dist.get_rank(self.group)
        x, fields = as_array("x", x) if is_distributed(x) else x, _whole(fields)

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
            own = first + torch.arange(counts[rank]) if ids is None else ids
            stored.append(index.add(x, own, fields=fields))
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
        """The vectors of ``ids``, from whichever rank holds them, with no gradient.

        ``refined`` reads the vectors that are kept for ``refine``.
        """

        def read(own: Tensor, call: Message) -> Message:
            return {"vectors": self.index.reconstruct(own, bool(call["refined"]))}

        found = self._looked_up(ids, read, lambda: {"refined": torch.tensor(bool(refined))})
        return found["vectors"]

    def get_fields(self, ids: Array) -> dict[str, Tensor]:
        """The fields of ``ids``, from whichever rank holds them."""
        return self._looked_up(ids, lambda own, _: self.index.get_fields(own), dict)

    def set_fields(self, ids: Array, fields: dict[str, Array]) -> None:
        """Sets fields wherever ``ids`` lie. Over all ranks, an id may be named once."""
        shard, fields = Shard(self.index), _whole(fields)

        def values() -> Message:
            return shard.field_entries(fields, list(as_array("ids", ids).shape))

        def write(own: Tensor, call: Message) -> Message:
            self.index.set_fields(own.flatten(), call)
            named.append(own[own >= 0])
            once, counts = torch.cat(named).unique(return_counts=True)
            if (counts > 1).any():
                raise ValueError(
                    f"ids must be distinct, but two ranks set {int(once[counts > 1][0])}"
                )
            return {}

        named: list[Tensor] = []
        with shard.editing():
            self._looked_up(ids, write, values)

    def _looked_up(
        self, ids: Array, visit: Callable[[Tensor, Message], Message], more: Callable[[], Message]
    ) -> Message:
        """What the rank that holds each id says of it. An id that none holds raises on all.

        Each rank's ``visit`` gets each rank's ids, with -1 for those it lacks, and its ``more``.
        """

        # "id" is the one name that no field has.
        def reply(call: Message) -> Message:
            held = self.index.contains(asked := call.pop("id"))
            return {"id": held} | visit(asked.masked_fill(~held, -1), call)

        ids = as_array("ids", ids) if is_distributed(ids) else ids
        calls = self._exchange(lambda: {"id": as_ids("ids", ids, self._device)} | more())
        own = calls[dist.get_rank(self.group)]["id"]
        replies = self._exchange(lambda: [reply(call) for call in calls])
        holdings = [reply.pop("id") for reply in replies]
        absent = own[~torch.stack(holdings).any(0) & (own != -1)]

        def check() -> Message:
            if absent.numel() > 0:
                raise ValueError(f"id {int(absent[0])} is not in the index")
            return {}

        self._exchange(check)
        for held, theirs in zip(holdings[1:], replies[1:], strict=True):
            for name, values in theirs.items():
                replies[0][name][held] = values[held]
        return replies[0]

    def forward(
        self,
        queries: Tensor,
        k: int | None = None,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
        where: dict[str, Array] | None = None,
        nprobe: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What one index of all the vectors gives for this rank's queries, up to ties.

        The arguments are those of the index. Under ``allow`` or ``where``, each shard decides for
        itself how many lists to probe.
        """
        shard, count = Shard(self.index), self.index.k if k is None else k

        def ask() -> Message:
            wanted = checked_int("k", count, 0)
            return shard.question(queries, where, nprobe, allow=allow, exclude=exclude, k=wanted)

        calls = self._exchange(ask)
        answers = self._exchange(lambda: [shard.answer(call) for call in calls])
        return shard.merge(answers, as_tensor("queries", queries).to(shard.device), count)

    def range_search(
        self,
        queries: Tensor,
        threshold: Tensor | float,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
        where: dict[str, Array] | None = None,
        nprobe: int | None = None,
        limit: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What one index of all the vectors gives for this rank's queries, up to ties.

        The arguments are those of the index's ``range_search``.
        """
        shard = Shard(self.index)

        def ask() -> Message:
            most = None if limit is None else checked_int("limit", limit, 0)
            bounds = {"threshold": as_tensor("threshold", threshold), "limit": most}
            return shard.question(queries, where, nprobe, allow=allow, exclude=exclude, **bounds)

        calls = self._exchange(ask)
        answers = self._exchange(lambda: [shard.answer_range(call) for call in calls])
        return shard.merge_ranges(answers, as_tensor("queries", queries).to(shard.device), limit)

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
