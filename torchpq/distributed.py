"""One index over several processes, and indexes inside ``DistributedDataParallel``."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpq._exchange import Message, exchange
from torchpq._inputs import Array, as_array, as_ids, as_tensor, checked_int
from torchpq._kmeans import seeded
from torchpq.nn import HammingIndex, IVFPQIndex, PQIndex, _fitting
from torchpq.nn._gradients import attached, decoded, is_tracked
from torchpq.nn._index import Index
from torchpq.nn._lists import lists_of
from torchpq.nn._ranking import best_first, row_scores

__all__ = ["ShardedIndex", "exclude_index_buffers"]


def _of_the_shard(name: str) -> property:
    return property(
        lambda self: getattr(self.index, name), lambda self, value: setattr(self.index, name, value)
    )


def _best(found: Message, count: int, metric: str) -> Message:
    """The ``count`` best-scoring slots of tensors ``[..., slots]`` or ``[..., slots, D]``."""
    scores, ids, order = best_first(found["scores"], found["ids"], count, metric)
    return {
        name: x.take_along_dim(order if x.dim() == ids.dim() else order[..., None], ids.dim() - 1)
        for name, x in found.items()
    } | {"scores": scores, "ids": ids}


class ShardedIndex(nn.Module):
    """Holds a part of the vectors on each rank of ``group``, and searches them all.

    Every method, and ``ntotal``, is collective: all ranks call it, each with its own arguments,
    which may be empty. If it fails on one rank it raises on all and changes nothing. Backward
    needs no communication.

    Args:
        index: This rank's shard, with the same settings on every rank. Its state dict is the shard.
    """

    k = _of_the_shard("k")
    nprobe = _of_the_shard("nprobe")

    def __init__(
        self, index: PQIndex | IVFPQIndex | HammingIndex, group: "dist.ProcessGroup | None" = None
    ) -> None:
        super().__init__()
        if not isinstance(index, Index):
            raise TypeError(f"index must be a torchpq index, got {type(index).__name__}")
        self.index: Any = index
        self.group = group

    @property
    def ntotal(self) -> int:
        """The number of vectors on all ranks."""
        return sum(self._from_each_rank(lambda: self.index.ntotal))

    def fit(self, x: Any, *, seed: int = 0, progress: bool | None = None) -> "ShardedIndex":
        """Learns one quantizer, on the first rank, from a sample of all ranks' ``x [N, dim]``."""
        index, rank = self.index, dist.get_rank(self.group)

        def rows() -> Array:
            index._check_empty()
            return _fitting.training_rows(x, index.dim, 0, "")

        self._check_settings()
        counts = self._from_each_rank(lambda: len(rows()))
        wanted = _fitting.sample_rows(getattr(index, "nlist", 0), 2 ** getattr(index, "bits", 8))

        def send_sample() -> list[Message]:
            share = math.ceil(wanted * counts[rank] / max(1, sum(counts)))
            messages: list[Message] = [{} for _ in counts]
            if share > 0:
                chosen = _fitting.choose(counts[rank], share, seeded(seed))
                messages[0]["x"] = _fitting.read_sample(rows(), chosen, self._device, progress)
            return messages

        samples = [message["x"] for message in self._exchange(send_sample) if message]

        def learn() -> Message:
            if rank > 0:
                return {}
            sample = torch.cat([torch.empty(0, index.dim, device=self._device), *samples])
            return index.fit(sample, seed=seed, progress=progress)._learned()

        index._set_fit(**self._exchange(learn)[0])
        return self

    def add(self, x: Array, ids: Array | None = None, replace: bool = False) -> Tensor:
        """Stores ``x`` on this rank and returns its ids, which are distinct over all ranks.

        Automatic ids are handed out in rank order. ``replace`` also reaches other ranks' vectors.
        """
        index, rank = self.index, dist.get_rank(self.group)

        def announce() -> Message:
            count = math.prod(as_array("x", x).shape[:-1])
            own = {} if ids is None else {"ids": as_ids("ids", ids, self._device).flatten()}
            return own | {"sizes": torch.tensor([count, index._largest_id])}

        calls = self._exchange(announce)
        counts, largest_ids = torch.stack([call["sizes"] for call in calls]).T.tolist()
        given = torch.cat([index._ids[:0], *(call["ids"] for call in calls if "ids" in call)])
        before = sum(counts[other] for other in range(rank) if "ids" not in calls[other])
        first = max(largest_ids + ([int(given.max())] if len(given) else [])) + 1 + before
        stored: list[Tensor] = []

        def store() -> Message:
            # Every rank's ids are held against this shard, which gives up those that they replace.
            index._delete(index._claim(given, [len(given)], replace)[1])
            stored.append(index.add(x, first + torch.arange(counts[rank]) if ids is None else ids))
            return {}

        with index._editing():
            self._exchange(store)
        return stored[0]

    def remove(self, ids: Array) -> int:
        """Removes the ids that any rank names, and returns how many vectors went in all."""
        calls = self._exchange(lambda: {"ids": as_ids("ids", ids, self._device).flatten()})
        named = torch.cat([call["ids"] for call in calls])
        with self.index._editing():
            return sum(self._from_each_rank(lambda: self.index.remove(named)))

    def reset(self) -> None:
        """Empties the index and restarts automatic ids at 0. The fit is kept."""
        self.index.reset()

    def reconstruct(self, ids: Array) -> Tensor:
        """The vectors of ``ids``, from whichever rank holds them, with no gradient."""
        index = self.index
        calls = self._exchange(lambda: {"ids": as_ids("ids", ids, self._device)})

        def reply(asked: Tensor) -> Message:
            held = index._rows_of(asked) >= 0
            return {"held": held, "vectors": index.reconstruct(asked.masked_fill(~held, -1))}

        replies = self._exchange(lambda: [reply(call["ids"]) for call in calls])
        asked = calls[dist.get_rank(self.group)]["ids"]
        absent = asked[~torch.stack([r["held"] for r in replies]).any(0) & (asked != -1)]

        def check() -> Message:
            if absent.numel() > 0:
                raise ValueError(f"id {int(absent[0])} is not in the index")
            return {}

        self._exchange(check)
        return torch.stack([r["vectors"] for r in replies]).sum(0)

    def forward(
        self,
        queries: Tensor,
        k: int | None = None,
        allow: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What one index of all the vectors gives for this rank's queries, up to ties."""
        index = self.index
        count = index.k if k is None else k
        is_float = index.refine > 0 or not isinstance(index, HammingIndex)
        sources = [queries] if index.refine > 0 else [queries, *index.parameters()]
        needs_gradient = is_float and is_tracked([x for x in sources if isinstance(x, Tensor)])

        def ask() -> Message:
            given = {"queries": queries, "allow": allow, "exclude": exclude}
            tensors = {name: as_tensor(name, x) for name, x in given.items() if x is not None}
            return tensors | {"options": torch.tensor([checked_int("k", count, 0), needs_gradient])}

        calls = self._exchange(ask)
        replies = self._exchange(lambda: [self._answer(call) for call in calls])
        slots = replies[0]["ids"].dim() - 1
        found = {name: torch.cat([reply[name] for reply in replies], slots) for name in replies[0]}
        best = _best(found, count * max(1, index.refine), index._metric)
        if index.refine > 0:
            best = _best(best | {"scores": best["refined"]}, count, index._metric)
        scores = self._with_gradient(queries, best) if needs_gradient else best["scores"]
        return scores, best["ids"]

    @torch.no_grad()
    def _answer(self, call: Message) -> Message:
        """This shard's candidates, and what the asking rank needs to differentiate them."""
        index, (k, needs_gradient) = self.index, call["options"].tolist()
        filters = call.get("allow"), call.get("exclude")
        index._check_search(call["queries"], k, self._device)
        prepared, scores, rows, ids = index._candidates(call["queries"], k, *filters)
        reply = {"scores": scores, "ids": ids}
        if index.refine > 0:
            reply["refined"] = row_scores(
                prepared, index._vectors, rows.clamp_min(0), index._metric
            )
        if needs_gradient:
            reply["stored"] = (index._vectors if index.refine > 0 else index._codes)[rows]
            if isinstance(index, IVFPQIndex):
                reply["lists"] = lists_of(rows, index._list_starts, index._list_ends)
        return reply

    def _with_gradient(self, queries: Tensor, best: Message) -> Tensor:
        index = self.index
        found = best["scores"], best["ids"], as_tensor("queries", queries).to(self._device)
        if index.refine > 0:
            return attached(*found, best["stored"], index._metric, None, None)
        vectors = decoded(best["stored"], index.codebook, index.bits)
        centroids = index.centroids[best["lists"]] if "lists" in best else None
        return attached(*found, vectors, index._metric, index.rotation, centroids)

    def _check_settings(self) -> None:
        settings: list = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(settings, self.index._settings(), self.group)
        for rank, theirs in enumerate(settings):
            if theirs != settings[0]:
                raise ValueError(
                    f"every rank's index must have the same settings, but rank 0 has {settings[0]} "
                    f"and rank {rank} has {theirs}"
                )

    @property
    def _device(self) -> torch.device:
        return self.index._ids.device

    def _exchange(self, write: Callable[[], Message | Sequence[Message]]) -> list[Message]:
        return exchange(write, self._device, self.group)

    def _from_each_rank(self, count: Callable[[], int]) -> list[int]:
        return [int(m["count"]) for m in self._exchange(lambda: {"count": torch.tensor(count())})]


def exclude_index_buffers(model: nn.Module) -> None:
    """Keeps ``DistributedDataParallel`` from overwriting each rank's indexes with rank 0's.

    Call it on the module that will be wrapped. A codebook that requires grad is still synchronised,
    so all ranks must share its fit, as those of a :class:`ShardedIndex` do.
    """
    names = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Index):
            tensors = (*module.named_buffers(prefix), *module.named_parameters(prefix))
            names.update(name for name, tensor in tensors if not tensor.requires_grad)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, sorted(names)
    )
