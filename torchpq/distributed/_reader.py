"""Reads the states of torchpq's modules out of a checkpoint, and deals an index's rows out anew."""

import os
import warnings
from collections.abc import Callable
from itertools import accumulate, count, takewhile
from typing import Any

import torch

from torchpq._arguments import is_distributed
from torchpq.nn._indexes.shard import Shard
from torchpq.nn._indexes.storage.saved import joined_rows
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import Module

State = dict[str, Any]


def call_checkpoint(
    function: Callable[..., Any], state: State, folder: str | os.PathLike, **options: Any
) -> None:
    from torch.distributed.checkpoint import CheckpointException

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            function(state, checkpoint_id=os.fspath(folder), **options)
        except CheckpointException as error:  # no Exception, so most handlers would miss it
            cause = next(iter(error.failures.values()))[0]
            raise RuntimeError(f"the checkpoint in {folder} failed: {cause}") from error


class Reader:
    """One rank's reading of a checkpoint, which needs no other rank."""

    def __init__(self, folder: str | os.PathLike) -> None:
        from torch.distributed.checkpoint import FileSystemReader

        self.folder = folder
        metadata = FileSystemReader(folder).read_metadata()
        self.entries: State = metadata.state_dict_metadata
        self.paths: dict[str, tuple] = metadata.planner_data  # of each entry, before flattening

    def fill(self, state: State) -> None:
        from torch.distributed.checkpoint import load

        call_checkpoint(load, state, self.folder, no_dist=True)

    def read(self, prefix: str, names: list[str], like: State) -> State:
        """New tensors, of the saved shapes unless those of ``like`` are sharded."""
        state: State = {}
        for name in names:
            entry = self.entries[prefix + name]
            if is_distributed(like.get(name)):
                state[prefix + name] = torch.empty_like(like[name])
            elif hasattr(entry, "size"):
                state[prefix + name] = torch.empty(
                    entry.size, dtype=entry.properties.dtype, device="cpu"
                )
            else:  # no tensor
                state[prefix + name] = None
        self.fill(state)
        return {name: state[prefix + name] for name in names}

    def names_under(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self.entries if key.startswith(prefix)]

    def state_of(self, module: Module, prefix: str, like: State, place: tuple[int, int]) -> State:
        # An index may be saved within a ShardedIndex and loaded without, or the reverse.
        places = [
            f"model.{path}" for path in (prefix, prefix + "index.", prefix.removesuffix("index."))
        ]
        prefix = next(
            (path for path in places if path + "format_version" in self.entries), places[0]
        )
        shards = list(
            takewhile(
                lambda path: path + "ids" in self.entries, (f"{prefix}shard_{n}." for n in count())
            )
        )
        names = [
            name
            for name in self.names_under(prefix)
            if not (prefix + name).startswith(tuple(shards))
        ]
        if not isinstance(module, VectorIndex) or (not shards and place[1] == 1):
            return self.nested(prefix, self.read(prefix, names, like))
        row_keys = Shard(module).row_keys
        others = self.nested(
            prefix, self.read(prefix, [name for name in names if name not in row_keys], like)
        )
        return others | self.rows(shards or [prefix], row_keys, *place) if others else {}

    def rows(self, shards: list[str], keys: list[str], rank: int, ranks: int) -> State:
        """This rank's own shard, or under another number of ranks an equal part of all rows."""
        keys = [key for key in keys if shards[0] + key in self.entries]
        if len(shards) == ranks:
            return self.read(shards[rank], keys, {})
        sizes = [self.entries[shard + "ids"].size[0] for shard in shards]
        begin, end = sum(sizes) * rank // ranks, sum(sizes) * (rank + 1) // ranks
        spans = [
            (shard, slice(max(begin - first, 0), end - first))
            for shard, first, size in zip(shards, accumulate([0, *sizes]), sizes, strict=False)
            if first < end and begin < first + size
        ]
        keys.remove("largest_id")
        parts = [
            (self.read(shard, keys, {}), taken) for shard, taken in spans or [(shards[0], slice(0))]
        ]
        largest = max(self.read(shard, ["largest_id"], {})["largest_id"] for shard in shards)
        return joined_rows(parts) | {"largest_id": largest}

    def nested(self, prefix: str, flat: State) -> State:
        """The entries under ``prefix``, in the dictionaries and lists that they were saved in."""
        root: State = {}
        for name, value in flat.items():
            top, first, *rest = self.paths[prefix + name]
            path, node = [f"{top}.{first}".removeprefix(prefix), *rest], root
            for step in path[:-1]:
                node = node.setdefault(step, {})
            node[path[-1]] = value
        return _with_lists(root)

    def optimizer_state(self, parameters: State) -> State:
        """As it was saved, whatever state the optimizer has now."""
        if not (names := self.names_under("optimizer.")):
            raise RuntimeError(f"the checkpoint in {self.folder} was saved with no optimizer")
        like = {}
        for name in names:
            parameter = parameters.get(self.paths["optimizer." + name][2])
            if (
                parameter is not None
                and getattr(self.entries["optimizer." + name], "size", None) == parameter.shape
            ):
                like[name] = parameter
        saved = self.nested("optimizer.", self.read("optimizer.", names, like))
        # A parameter that never had a gradient has no state, which is no fault.
        unused: State = {name: {} for group in saved["param_groups"] for name in group["params"]}
        return saved | {"state": unused | saved.get("state", {})}


def _with_lists(node: Any) -> Any:
    if type(node) is not dict:
        return node
    items = {key: _with_lists(value) for key, value in node.items()}
    is_list = len(items) > 0 and items.keys() == set(range(len(items)))
    return [items[place] for place in range(len(items))] if is_list else items
