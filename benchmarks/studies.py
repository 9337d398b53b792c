"""Looks for cliffs: sizes or kinds of data that cost far more than their neighbours."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

import torchpq
from benchmarks import baselines, corpora, data, failures, measure
from benchmarks.attention import prefill
from benchmarks.data import FLAT, IVF, Corpus, Index, Layout
from benchmarks.filtered import shares
from benchmarks.high_recall import choices, frontier
from benchmarks.kv_cache import generate, perplexity
from benchmarks.trials import check_search

Result = dict[str, Any]
CLIFF = 2  # The most that a neighbour may cost more for each query, scanned row and dimension.
BATCHES = [2**power for power in range(17)]
KS = 1, 3, 10, 30, 100, 200, 500, 1000, 2000, 5000, 10_000
SCALAR_WIDTHS = 64, 96, 100, 128, 192, 256, 384, 512, 768, 1000, 1536, 2048, 3072
Axes = Iterator[tuple[str, dict[Any, Result]]]


def synthetic(device: str, dim: int = 128, queries: int = 2048, share: float = 1) -> Corpus:
    rows = int(share * (1_000_000 if device == "cuda" else 100_000))
    return Corpus(*data.embeddings(rows, dim, device, queries))


def rows_scanned(index: Index, queries: Tensor) -> int:
    state = index.state_dict()
    if "centroids" not in state:
        return len(queries) * index.ntotal
    probes = torchpq.knn(queries, state["centroids"], min(index.nprobe, index.nlist))[1]
    return int((state["list_ends"] - state["list_starts"])[probes].sum())


def time_search(index: Index, queries: Tensor, k: int = 10, against_torch: bool = True) -> Result:
    device = queries.device.type
    check_search(index, queries, k)
    seconds = measure.wall_time(lambda: index(queries, k), device)
    result = {"ms": seconds * 1e3, "cost": seconds / rows_scanned(index, queries) / index.dim}
    if against_torch:
        # It is spared the decoding, and a batch that would not fit in memory is extrapolated.
        points = torch.randn(index.ntotal, index.dim, device=device)
        some = queries[: 512 if device == "cuda" else 128]
        peer = baselines.DenseSearch(points)
        peer(some, k)
        once = measure.time_once(lambda: peer(some, k), device)
        result["torch_ms"] = once * 1e3 * len(queries) / len(some)
    return result


def along(axis: str, sizes: Iterable[Any], point: Callable[[Any], Result]) -> Axes:
    points = {}
    for size in sizes:
        with failures.reported(f"{axis} {size}"):
            points[size] = point(size)
    yield axis, points


def batch_and_k(name: str, index: Index, queries: Tensor) -> Axes:
    yield from along(f"{name} batch", BATCHES, lambda count: time_search(index, queries[:count]))
    yield from along(f"{name} k", KS, lambda k: time_search(index, queries[:2048], k))


def pq_axes(device: str) -> Axes:
    plain = synthetic(device, queries=65_536)
    queries = plain.queries[:2048]
    ivf, flat = IVF.build(plain), FLAT.build(plain)
    for name, index in (("ivf", ivf), ("flat", flat)):
        yield from batch_and_k(name, index, plain.queries)

    probing = {}
    for ivf.nprobe in (2**power for power in range(11)):
        probing[ivf.nprobe] = time_search(ivf, queries)
    yield "ivf nprobe", probing

    def built(layout: Layout, corpus: Corpus = plain) -> Result:
        return time_search(layout.build(corpus), corpus.queries[:2048])

    widths = (32, 64, 96, 100, 128, 256, 384, 768, 1536)
    yield "ivf width", {d: built(replace(IVF, m=d // 4), synthetic(device, d)) for d in widths}
    wide = synthetic(device, 96)
    dsubs = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    yield "ivf dsub", {dsub: built(replace(IVF, m=96 // dsub), wide) for dsub in dsubs}
    yield "ivf bits", {bits: built(replace(IVF, bits=bits)) for bits in (4, 6, 8, 10)}

    skews = {}
    ivf.nprobe = IVF.nprobe
    for share in (0, 0.1, 0.3, 0.6):
        # This share of the vectors, and of the queries, is drawn toward one of four centroids.
        base, asked = plain.base.clone(), queries.clone()
        for x in (base, asked):
            part = x[: int(share * len(x))]
            part.lerp_(ivf.centroids[torch.arange(len(part), device=device) % 4], 0.6)
        ivf.reset()
        ivf.add(base)
        skews[share] = time_search(ivf, asked)
    yield "ivf skew", skews


def scalar_axes(device: str) -> Axes:
    plain = synthetic(device, queries=BATCHES[-1])
    nlist = data.lists_for(plain, 1)
    layouts = [Layout(lists, bits=bits, codes="SQ") for lists in (nlist, 0) for bits in (8, 4)]
    for layout in layouts:
        yield from batch_and_k(str(layout), layout.build(plain), plain.queries)

    def built(layout: Layout) -> Result:
        return time_search(layout.build(plain), plain.queries[:2048])

    for layout in [*layouts, replace(IVF, nlist=nlist)]:
        yield from along(
            f"{layout} metric",
            ("l2", "ip", "cosine"),
            lambda metric, layout=layout: built(replace(layout, metric=metric)),
        )

    # A quarter of the rows, so that the widest fit in memory. One query takes another kernel.
    counts = 2048, 1
    widths: dict[tuple[Layout, int], dict[int, Result]] = {k: {} for k in product(layouts, counts)}
    for dim in SCALAR_WIDTHS:
        corpus = synthetic(device, dim, share=0.25)
        for layout in layouts:
            with failures.reported(f"{layout} width {dim}"):
                index = layout.build(corpus)
                for count in counts:
                    widths[layout, count][dim] = time_search(index, corpus.queries[:count])
    for (layout, count), points in widths.items():
        yield f"{layout} width, batch {count}", points


def cliffs(axes: Axes) -> Iterator[tuple[str, Result]]:
    for axis, points in axes:
        violations = [
            f"{size} loses to torch ({point['torch_ms']:.3g} ms)"
            for size, point in points.items()
            if point["ms"] > point["torch_ms"]
        ]
        for pair in pairwise(points):
            cheap, dear = sorted(pair, key=lambda size: points[size]["cost"])
            if (ratio := points[dear]["cost"] / points[cheap]["cost"]) > CLIFF:
                violations.append(f"{dear} costs {ratio:.2f}x {cheap}")
        yield axis, {"points": points, "violations": violations}


def sweep(device: str) -> Iterator[tuple[str, Result]]:
    """One size at a time around 2,048 queries, k=10, 128 wide, dsub=4, 8 bits and nprobe=32."""
    return cliffs(pq_axes(device))


def scalars(device: str) -> Iterator[tuple[str, Result]]:
    """As `sweep`, for scalar codes of 8 and 4 bits, inverted and flat, and for the metrics."""
    return cliffs(scalar_axes(device))


def awkward_corpora(clean: Corpus) -> dict[str, Corpus]:
    def changed(change: Callable[[Tensor], Tensor]) -> Corpus:
        return Corpus(change(clean.base), change(clean.queries))

    def with_rows(rows: Any, values: Tensor | float) -> Corpus:
        base = clean.base.clone()
        base[rows] = values
        return Corpus(base, clean.queries)

    scales = torch.ones_like(clean.base[0])
    scales[[3, 50, 101]] = 100
    spread, tenth = clean.base.std(), slice(None, None, 10)
    return {
        "far": changed(lambda x: x + 100),
        "outliers": changed(lambda x: x * scales),
        "log-normal": changed(lambda x: (2 * x / spread).exp()),
        "sparse": changed(lambda x: x * (x > 1.6 * spread)),
        "two groups": changed(lambda x: x + 100 * x[:, :1].sign()),
        "stray": with_rows((5, 7), -9999),
        "pairs": with_rows(tenth, clean.base[1::10]),
        "copies": with_rows(tenth, clean.base[1]),
        "all equal": with_rows(slice(None), clean.base[1]),
    }


def stress(device: str) -> Iterator[tuple[str, Result]]:
    """Data that weakens a bound on rounding, beside clean data."""
    clean = synthetic(device)
    variants = {"clean": clean} | awkward_corpora(clean)
    scalar = Layout(IVF.nlist, codes="SQ"), Layout(0, codes="SQ")
    for name, layout in zip(
        ("ivf", "flat", "ivf sq", "flat sq"), (IVF, FLAT, *scalar), strict=True
    ):
        points = {
            kind: time_search(layout.build(corpus), corpus.queries, against_torch=False)
            for kind, corpus in variants.items()
        }
        ratios = {kind: point["ms"] / points["clean"]["ms"] for kind, point in points.items()}
        violations = [f"{kind} takes {x:.2f}x clean" for kind, x in ratios.items() if x > CLIFF]
        yield f"{name} stress", {"points": points, "violations": violations}


def scale(device: str) -> Iterator[tuple[str, Result]]:
    """100 million 32-byte codes (a million on the CPU), added from the host in chunks."""
    step = 2_000_000 if device == "cuda" else 20_000
    corpus = synthetic(device, queries=10_000)
    layout = Layout(4096 if device == "cuda" else 256, 32, nprobe=64)
    index = layout.empty(corpus).fit(corpus.base)
    host = torch.empty(step, 128, pin_memory=device == "cuda")
    adding, points = 0.0, {}
    for chunk in range(1, 51):
        host.copy_(corpora.embeddings(step, 128, 1 + chunk, device))
        adding += measure.time_once(lambda: index.add(host), device)
        if chunk in (5, 50):
            held = sum(x.nbytes for x in [*index.buffers(), *index.parameters()])
            sizes = {"add_s": adding, "memory": held / index.ntotal / (32 + 8)}
            points[index.ntotal] = time_search(index, corpus.queries, against_torch=False) | sizes
    small, large = points.values()
    figures = {
        "memory over codes and ids": (large["memory"], 1.3),
        "search time for 10x the vectors": (large["ms"] / small["ms"], 11),
        "add time for 10x the vectors": (large["add_s"] / small["add_s"], 11),
    }
    note = ", ".join(f"{name} {value:.2f}x" for name, (value, _) in figures.items())
    violations = [name for name, (value, limit) in figures.items() if value > limit]
    note += f", added in {adding:.1f} s"
    yield "scale", {"points": points, "violations": violations, "note": note}


def curves(device: str) -> Iterator[tuple[str, Result]]:
    """What the plots show: sift1m in IVF1024,PQ32 by nprobe and by batch, with Faiss on the CPU."""
    corpus = data.corpus("sift1m", device)
    searchers: dict[str, Any] = {"torchpq": data.index(data.IVF, corpus)}
    if device == "cpu":
        searchers["Faiss"] = data.faiss_index(data.IVF, corpus)
    for name, index in searchers.items():

        def point(count: int, index: Any = index) -> Result:
            search, queries = getattr(index, "search", index), corpus.queries[:count]
            queries = queries.numpy() if hasattr(index, "search") else queries
            found = torch.as_tensor(search(queries, 10)[1])
            return {
                "ms": measure.wall_time(lambda: search(queries, 10), device) * 1e3,
                "queries": count,
                "recall": baselines.recall(found, data.truth(corpus, 10)[:count]),
            }

        by_nprobe = {}
        for index.nprobe in (1, 2, 4, 8, 16, 64, 128, 32):
            by_nprobe[index.nprobe] = point(10_000 if device == "cuda" else 2000)
        yield f"{name} by nprobe", {"points": dict(sorted(by_nprobe.items()))}
        batches = [2**power for power in range(14 if device == "cuda" else 12)]
        yield f"{name} by batch", {"points": {count: point(count) for count in batches}}


def tuning(device: str) -> Iterator[tuple[str, Result]]:
    """Recall on sift1m as each setting moves from nlist=1024, m=32, nprobe=32 and no refine."""
    corpus = data.corpus("sift1m", device)
    queries, truth = corpus.queries[: corpus.judged], data.truth(corpus, 10)

    def point(nprobe: int = 32, **settings: int) -> Result:
        layout = replace(data.IVF, **settings)
        index = data.index(layout, corpus)
        index.nprobe = nprobe
        recall = baselines.recall(index(queries)[1], truth)
        seconds = measure.wall_time(lambda: index(queries), device)
        index.nprobe = layout.nprobe
        return {"ms": seconds * 1e3, "recall": recall}

    settings = {
        "nprobe": (1, 4, 8, 16, 32, 64, 128),
        "m": (8, 16, 32, 64),
        "nlist": (256, 1024, 4096),
        "refine": (0, 2, 4, 10),
    }
    for name, values in settings.items():
        points = {value: point(**{name: value}) for value in values}
        note = "recall " + " ".join(f"{p['recall']:.3f}" for p in points.values())
        yield f"tuning {name}", {"points": points, "note": note}


STUDIES = {
    study.__name__: study
    for study in (sweep, scalars, stress, scale, curves, frontier, tuning, choices, shares)
} | {study.__name__: study for study in (prefill, perplexity, generate)}


def print_study(name: str, result: Result) -> None:
    times = " ".join(f"{size}:{point['ms']:.3g}" for size, point in result["points"].items())
    print(f"{name} {times and '(ms) ' + times}  {result.get('note', '')}")
    for line in result.get("table", ()):
        print(f"  {line}")
    if result.get("violations"):
        print("  VIOLATIONS: " + "; ".join(result["violations"]))
