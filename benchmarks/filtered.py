"""Searches under a filter, beside the same search without one. Ids are row numbers throughout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchpq
from benchmarks import baselines, contenders, data, measure
from benchmarks.data import Corpus, Index, Layout
from benchmarks.trials import Trial

Result = dict[str, Any]
FIELDS = {"shop": torch.int64, "price": torch.float32, "region": torch.int64}
RECALL_LOSS = 0.02  # the most that a filter may cost
CLIFF = 2  # the most that a share may cost over the next larger one
SHARES = 1, 0.5, 0.2, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5


@dataclass(frozen=True)
class Filter:
    arguments: dict[str, Any]  # of a search
    passes: Callable[[Tensor], Tensor]  # the same test in plain PyTorch, of ids [queries or 1, n]


@cache
def labelled(layout: Layout, corpus: Corpus) -> Index:
    """The layout's index with fields, which each filter sets to suit itself."""
    index = layout.empty(corpus, fields=FIELDS).fit(layout.training_rows(corpus), progress=False)
    index.add(corpus.base, progress=False, fields=dict.fromkeys(FIELDS, 0))
    return index


def _every_id(index: Index, queries: Tensor) -> Tensor:
    return torch.arange(index.ntotal, device=queries.device)


def _dealt(index: Index, queries: Tensor, groups: int) -> Tensor:
    """A random group for each row, all of the same size."""
    return torch.randperm(index.ntotal, device=queries.device) % groups


def _for_each(queries: Tensor, groups: int) -> Tensor:
    return torch.randint(groups, (len(queries),), device=queries.device)


def allowing(index: Index, queries: Tensor, share: float) -> Filter:
    """The same random ids for all queries."""
    is_allowed = _dealt(index, queries, index.ntotal) < max(1, round(share * index.ntotal))
    ids = is_allowed.nonzero().flatten()
    return Filter({"allow": ids[torch.randperm(len(ids))]}, lambda ids: is_allowed[ids])


def own_part(index: Index, queries: Tensor, share: float) -> Filter:
    """Each query has a random part of the rows."""
    parts = min(round(1 / share), index.ntotal)
    shops, own = _dealt(index, queries, parts), _for_each(queries, parts)
    index.set_fields(_every_id(index, queries), {"shop": shops})
    return Filter({"where": {"shop ==": own}}, lambda ids: shops[ids] == own[:, None])


def own_shop_and_price(index: Index, queries: Tensor, shops: int) -> Filter:
    """Each query has a shop, and a limit that a quarter to all of the prices are within."""
    shop, prices = own_part(index, queries, 1 / shops), torch.rand(index.ntotal).to(queries.device)
    limits = torch.empty(len(queries), device=queries.device).uniform_(0.25, 1)
    index.set_fields(_every_id(index, queries), {"price": prices})
    return Filter(
        {"where": shop.arguments["where"] | {"price <=": limits}},
        lambda ids: shop.passes(ids) & (prices[ids] <= limits[:, None]),
    )


def other_lists(index: Index, queries: Tensor, share: float, is_shared: bool) -> Filter:
    """Whole lists form regions of that share. All queries get the region that they probe least, or
    each one of those that it probes least."""
    state, count = index.state_dict(), min(round(1 / share), index.nlist)
    region_of_list = torch.randperm(index.nlist, device=queries.device) % count
    order = state["list_starts"].argsort()
    by_row = region_of_list[order].repeat_interleave(
        (state["list_ends"] - state["list_starts"])[order]
    )
    regions = torch.empty_like(by_row).scatter_(0, state["ids"], by_row)
    index.set_fields(_every_id(index, queries), {"region": regions})

    metric = "l2" if index.metric == "l2" else "ip"
    probes = torchpq.knn(queries, state["centroids"], min(index.nprobe, index.nlist), metric)[1]
    visits = torch.rand(len(queries), count, device=queries.device)  # which breaks ties
    visits.scatter_add_(1, region_of_list[probes], torch.ones_like(probes, dtype=visits.dtype))
    own = visits.floor().sum(0).argmin() if is_shared else visits.argmin(1)
    return Filter({"where": {"region ==": own}}, lambda ids: regions[ids] == own[..., None])


def excluding(index: Index, queries: Tensor, count: int) -> Filter:
    """Each query's best result, among random ids."""
    barred = torch.randint(index.ntotal, (len(queries), count), device=queries.device)
    barred[:, count // 2] = index(queries, 1)[1][:, 0]
    ordered = barred.sort().values

    def passes(ids: Tensor) -> Tensor:
        ids = ids.expand(len(queries), -1).contiguous()
        return ordered.gather(1, torch.searchsorted(ordered, ids).clamp_max(count - 1)) != ids

    return Filter({"exclude": barred}, passes)


def recall_among(found: Tensor, truth: Tensor) -> float:
    """`truth` has -1 where too few rows pass."""
    is_real = truth >= 0
    hits = (found[:, :, None] == truth[:, None]).any(1) & is_real
    return (hits.sum() / is_real.sum()).item()


def checked_recall(
    index: Index, corpus: Corpus, queries: Tensor, k: int, chosen: Filter | None
) -> float:
    """Among the rows that pass, which alone may be found, and must fill the slots."""
    arguments, passes = (chosen.arguments, chosen.passes) if chosen else ({}, None)
    found = index(queries, k, **arguments)[1]
    truth = baselines.exact_neighbours(queries, corpus.base, k, corpus.metric, passes)
    assert not passes or (passes(found) | (found < 0)).all(), "a row was found that does not pass"
    if arguments.keys() & {"allow", "where"}:
        assert torch.equal(found >= 0, truth >= 0), "slots are empty although rows pass"
    return recall_among(found, truth)


def _tuned(layout: Layout, corpus: Corpus, recall: float | None) -> Index:
    """With the nprobe of the unfiltered rows: the least that reaches `recall`, or the layout's."""
    index = labelled(layout, corpus)
    if recall is not None:
        ours = contenders.built(contenders.Ours, corpus, layout)
        assert ours, f"{layout} could not be built"
        index.nprobe = ours.tune(recall)["nprobe"]
    return index


def filtered_search(
    device: str,
    name: str,
    layout: Layout,
    recall: float | None,
    count: int,
    k: int,
    make: Callable[..., Filter],
    *options: Any,
) -> Trial:
    corpus = data.corpus(name, device)
    index, queries = _tuned(layout, corpus, recall), corpus.queries[:count]
    chosen = make(index, queries, *options)
    unfiltered = checked_recall(index, corpus, queries, k, None)
    return Trial(
        partial(index, queries, k, **chosen.arguments),
        recall=checked_recall(index, corpus, queries, k, chosen),
        least_recall=unfiltered - RECALL_LOSS,
        baseline=partial(index, queries, k),
        note=f"{layout} nprobe={index.nprobe}, recall {unfiltered:.3f} unfiltered",
    )


def shares(device: str) -> Iterator[tuple[str, Result]]:
    """Time and recall as ever fewer rows pass. On the CPU, beside Faiss's `IDSelectorBitmap` on an
    index of the same layout and nprobe."""
    corpus = data.corpus("text1m" if device == "cuda" else "sift1m", device)
    metric = "l2" if corpus.metric == "l2" else "cosine"
    layout = Layout(data.lists_for(corpus, 2), codes="SQ", metric=metric)
    index, queries, k = _tuned(layout, corpus, 0.955), corpus.queries[:1000], contenders.K
    unfiltered = {
        "ms": measure.wall_time(partial(index, queries, k), device) * 1e3,
        "recall": checked_recall(index, corpus, queries, k, None),
    }
    work = f"{len(corpus.base):,} rows, {layout}, nprobe {index.nprobe}, {len(queries):,} queries"

    def curve(points: dict[float, Result], **others: Any) -> Result:
        note = "recall " + " ".join(f"{point['recall']:.3f}" for point in points.values())
        return {"points": points, "note": note, "work": work} | others

    def ours(chosen: Filter) -> Result:
        call = partial(index, queries, k, **chosen.arguments)
        recall = checked_recall(index, corpus, queries, k, chosen)
        return {"ms": measure.wall_time(call, device) * 1e3, "recall": recall}

    allowed = {share: allowing(index, queries, share) for share in SHARES}
    for name, make in {"allow": allowed.get, "where": partial(own_part, index, queries)}.items():
        points = {share: ours(make(share)) for share in SHARES}
        violations = _violations(points, unfiltered["recall"])
        yield f"shares torchpq {name}", curve(points, unfiltered=unfiltered, violations=violations)
    if device == "cpu":
        peer = data.build_faiss(f"IVF{layout.nlist},SQ8", corpus, layout.training_rows(corpus))
        points = {s: _faiss(peer, index.nprobe, corpus, queries, allowed[s]) for s in SHARES}
        yield "shares Faiss IDSelector", curve(points)


def _violations(points: dict[float, Result], unfiltered_recall: float) -> list[str]:
    return [
        f"{share} costs {points[share]['ms'] / points[larger]['ms']:.2f}x {larger}"
        for larger, share in pairwise(points)
        if points[share]["ms"] > CLIFF * points[larger]["ms"]
    ] + [
        f"{share} has recall {point['recall']:.3f}"
        for share, point in points.items()
        if point["recall"] < unfiltered_recall - RECALL_LOSS
    ]


def _faiss(peer: Any, nprobe: int, corpus: Corpus, queries: Tensor, chosen: Filter) -> Result:
    """It is spared the making of its bitmap."""
    faiss, k = data.load_faiss(), contenders.K
    bitmap = np.packbits(chosen.passes(torch.arange(len(corpus.base))).numpy(), bitorder="little")
    selector = faiss.IDSelectorBitmap(bitmap)
    options = faiss.SearchParametersIVF(sel=selector, nprobe=nprobe)
    call = partial(peer.search, queries.numpy(), k, params=options)
    truth = baselines.exact_neighbours(queries, corpus.base, k, corpus.metric, chosen.passes)
    recall = recall_among(torch.from_numpy(call()[1]), truth)
    return {"ms": measure.wall_time(call, "cpu") * 1e3, "recall": recall}
