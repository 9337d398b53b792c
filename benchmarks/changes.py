"""Adding, replacing and reconstructing a few rows of a large index. Each call takes other rows."""

import copy
from itertools import cycle

import torch
from torch import Tensor
from torch.testing import assert_close

from benchmarks import data
from benchmarks.data import Layout
from benchmarks.measure import Call
from benchmarks.trials import Trial

TURNS = 1000


def some_ids(index: data.Index, count: int) -> list[Tensor]:
    """Sets of ids that lie all over the index."""
    ids = index.ids
    order = torch.randperm(len(ids), device=ids.device)
    return list(ids[order[: min(TURNS, len(ids) // count) * count]].split(count))


def add_one(device: str, name: str, layout: Layout) -> Trial:
    corpus = data.corpus(name, device)
    index, rows = copy.deepcopy(data.index(layout, corpus)), corpus.base[:TURNS].split(1)
    added = torch.cat([index.add(row) for row in rows[:8]])
    assert added.tolist() == list(range(len(corpus.base), index.ntotal)), "wrong ids"
    assert_close(index.reconstruct(added), index.reconstruct(torch.arange(8)), rtol=0, atol=0)
    turns = cycle(rows)

    def faiss_add() -> Call:
        peer = data.load_faiss().clone_index(data.faiss_index(layout, corpus))
        arrays = cycle([row.numpy() for row in rows])
        return lambda: peer.add(next(arrays))

    return Trial(
        lambda: index.add(next(turns)), peers={"Faiss": faiss_add} if device == "cpu" else {}
    )


def replace_some(device: str, name: str, layout: Layout, count: int) -> Trial:
    corpus = data.corpus(name, device)
    original = data.index(layout, corpus)
    index, sets = copy.deepcopy(original), some_ids(original, count)
    changes = [(corpus.base[ids.roll(1)], ids) for ids in sets]
    index.add(*changes[0], replace=True)
    assert index.ntotal == original.ntotal, "the number of vectors has changed"
    for ids, sources in ((sets[0], sets[0].roll(1)), (sets[1], sets[1])):
        assert_close(index.reconstruct(ids), original.reconstruct(sources), rtol=0, atol=0)
    turns = cycle(changes)
    return Trial(lambda: index.add(*next(turns), replace=True))


def reconstruct_some(device: str, name: str, layout: Layout, count: int) -> Trial:
    corpus = data.corpus(name, device)
    index = data.index(layout, corpus)
    sets = some_ids(index, count)
    alone = copy.deepcopy(index)
    alone.reset()
    alone.add(corpus.base[sets[0]], sets[0])
    assert_close(index.reconstruct(sets[0]), alone.reconstruct(sets[0]), rtol=0, atol=0)
    turns = cycle(sets)
    return Trial(lambda: index.reconstruct(next(turns)))
