"""Studies of speed at a recall: against other libraries, and of what `build_index` chooses."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torchpq
from benchmarks import baselines, contenders, data, failures, measure, peers
from benchmarks.contenders import K, Load, Ours, Point, built, format_point
from benchmarks.data import Corpus, Layout

Result = dict[str, Any]
RECALLS = 0.8, 0.9, 0.955, 0.985, 0.995
# What build_index promises: seconds on a GPU, recall below that asked for, time over the best.
BUILD_SECONDS, SHORTFALL, SLOWDOWN = 5, 0.01, 1.3


def inverted(corpus: Corpus, nlist: int) -> dict[str, Layout]:
    """One layout for each kind of code. Those that are too coarse alone are refined."""
    base = Layout(nlist, metric=metric_for(corpus))
    return {
        "SQ8": replace(base, codes="SQ"),
        "Flat": replace(base, codes="Flat"),
        "SQ4": replace(base, codes="SQ", bits=4, refine=4),
        "PQ": replace(base, m=corpus.base.shape[1] // 4, refine=6),
    }


def metric_for(corpus: Corpus) -> str:
    """Corpora judged by inner product are of unit vectors, which people search by cosine."""
    return "l2" if corpus.metric == "l2" else "cosine"


def frontier(device: str) -> Iterator[tuple[str, Result]]:
    """Each index at its fastest for a range of recalls, under the load of T1 or of C8."""
    on_gpu = device == "cuda"
    corpus = data.corpus("text1m" if on_gpu else "text100k", device)
    load = Load(10_000) if on_gpu else Load(2000, one_thread=True)
    layouts = inverted(corpus, data.lists_for(corpus, 2)).values()
    ours = [built(Ours, corpus, layout) for layout in layouts]
    theirs = peers.available(corpus) if on_gpu else [built(peers.FaissHNSW, corpus)]
    for contender in filter(None, ours + theirs):
        points = {r: point for r in RECALLS if (point := contender.fastest(load, r))}
        result = {"points": points, "rows": len(corpus.base), "ours": contender in ours}
        yield (
            f"frontier {contender.name}",
            result | {"table": [*map(format_point, points.values())]},
        )


def swept(corpus: Corpus) -> Iterator[Layout]:
    yield from (Layout(0, codes=codes, metric=metric_for(corpus)) for codes in ("SQ", "Flat"))
    for factor in (0.25, 0.5, 1, 2, 4):
        layouts = inverted(corpus, data.lists_for(corpus, factor)).values()
        # Refined indexes take longest to build and to tune, so they get fewer sizes.
        yield from (layout for layout in layouts if factor in (0.5, 2) or not layout.refine)


def chosen(corpus: Corpus, recall: float, load: Load) -> Point:
    device, metric = corpus.base.device.type, metric_for(corpus)
    index, seconds = measure.timed(
        lambda: torchpq.build_index(corpus.base, metric, recall=recall, progress=False), device
    )
    timed, (judged, truth) = corpus.queries[: load.count], contenders.half(corpus)
    return {
        "index": repr(index),
        "settings": {},
        "ms": load.clock(lambda: index(timed, K), device) * 1e3,
        "recall": baselines.recall(index(judged, K)[1], truth),
        "bytes_per_vector": contenders.bytes_per_vector(index),
        "build_seconds": seconds,
    }


def beside_sweep(corpus: Corpus, recall: float) -> Result:
    load = Load(1000)
    rivals = filter(None, (built(Ours, corpus, layout) for layout in swept(corpus)))
    sweep = [point for rival in rivals if (point := rival.fastest(load, recall))]
    sweep.sort(key=lambda point: point["ms"])
    choice = chosen(corpus, recall, load)
    slowdown, on_gpu = choice["ms"] / sweep[0]["ms"], corpus.base.is_cuda
    broken = {
        f"takes over {SLOWDOWN}x the best": slowdown > SLOWDOWN,
        f"recall is over {SHORTFALL} short": choice["recall"] < recall - SHORTFALL,
        f"takes over {BUILD_SECONDS} s to build": on_gpu
        and choice["build_seconds"] > BUILD_SECONDS,
    }
    return {
        "points": {"build_index": choice, "best": sweep[0]},
        "sweep": sweep,
        "note": f"{slowdown:.2f}x",
        "table": [*map(format_point, [choice, *sweep])],
        "violations": [promise for promise, is_broken in broken.items() if is_broken],
    }


def choices(device: str) -> Iterator[tuple[str, Result]]:
    """1,000 queries through what `build_index` chooses, beside a sweep of classes and nlist."""
    sizes = ("100k", "1m") if device == "cuda" else ("100k",)
    for source, size, recall in product(("text", "sift"), sizes, (0.95, 0.99)):
        name, result = f"choices {source}{size} {recall}", None
        with failures.reported(name):
            result = beside_sweep(data.corpus(source + size, device), recall)
        if result:
            yield name, result
