"""Corpora, true neighbours and indexes, each made once in a run and shared by its rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import baselines, corpora, text
from torchpq import nn

Index = torch.nn.Module
CACHE = Path(__file__).parents[1] / "build" / "corpora"
QUERIES = 10_000
# The model that embeds text, by name or folder, or else the Path of a file of (base, queries).
text_source: str | Path = text.MODEL


@dataclass(frozen=True, eq=False)
class Corpus:
    base: Tensor
    queries: Tensor
    metric: str = "l2"
    judged: int = 2000  # Recall at fixed settings is over this many queries.


def kept_on_disk(name: str, make: Callable[[], Any]) -> Any:
    path = CACHE / f"{name}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return torch.load(path)


def sift(n: int, seed: int) -> Tensor:
    """A million descriptors take a minute on two cores. Their values are bytes."""
    return kept_on_disk(f"sift-{n}-{seed}", lambda: corpora.sift(n, seed).byte())


def text_embeddings(rows: int) -> tuple[Tensor, Tensor]:
    if isinstance(text_source, Path):
        base, queries = torch.load(text_source, "cpu", mmap=True)
    else:
        # Only a GPU makes them all, and so makes them once for both sizes.
        made = text.ROWS if torch.cuda.is_available() else rows
        base, queries = kept_on_disk(
            f"text-{made}-{Path(text_source).resolve().name}",
            lambda: text.embeddings(made, lambda: text.load_encoder(text_source)),
        )
    if len(base) < rows:
        print(f"There are only {len(base):,} text embeddings; the targets are for {rows:,}")
    return base[:rows], queries


def embeddings(n: int, dim: int, device: str, queries: int = QUERIES) -> tuple[Tensor, Tensor]:
    return corpora.embeddings(n, dim, 0, device), corpora.embeddings(queries, dim, 1, device)


@cache
def corpus(name: str, device: str) -> Corpus:
    rows = 100_000 if name.endswith("100k") else 1_000_000
    if name in ("sift1m", "sift100k"):
        base = sift(1_000_000, 0)[:rows]
        return Corpus(base.to(device).float(), sift(QUERIES, 1).to(device).float())
    if name in ("text1m", "text100k"):
        return Corpus(*(x.to(device, torch.float, copy=True) for x in text_embeddings(rows)), "ip")
    if name == "emb1m":
        return Corpus(*embeddings(1_000_000, 768, device), "ip")
    assert name == "emb20m", name
    return Corpus(*embeddings(20_000_000, 128, device), judged=1000)


@cache
def truth(data: Corpus, k: int) -> Tensor:
    return baselines.exact_neighbours(data.queries[: data.judged], data.base, k, data.metric)


def lists_for(data: Corpus, factor: float) -> int:
    """The power of two nearest to `factor` times the square root of the number of rows."""
    return 2 ** round(math.log2(factor * len(data.base) ** 0.5))


@dataclass(frozen=True)
class Layout:
    """A class of index and its settings. `nlist=0` is a flat index."""

    nlist: int
    m: int = 0
    bits: int = 8
    nprobe: int = 32
    refine: int = 0
    refine_bits: int | None = None
    rotate_to: int | None = None
    codes: str = "PQ"  # or "SQ", or "Flat" for float16 vectors
    metric: str | None = None  # None is that of the corpus.

    def __str__(self) -> str:
        codes = {"PQ": f"PQ{self.m}x{self.bits}", "SQ": f"SQ{self.bits}", "Flat": "Flat16"}
        stages = (
            self.rotate_to and f"Rotate{self.rotate_to}",
            self.nlist and f"IVF{self.nlist}",
            codes[self.codes],
            self.refine and f"Refine{self.refine_bits or 16}",
        )
        return ",".join(filter(None, stages))

    def code_bytes(self, dim: int) -> float:
        """What a scan reads of each row."""
        return {"PQ": self.m * self.bits, "SQ": dim * self.bits, "Flat": dim * 16}[self.codes] / 8

    def training_rows(self, data: Corpus) -> Tensor:
        return data.base[: max(262_144, 256 * self.nlist)]

    def empty(self, data: Corpus, **others: Any) -> Index:
        names = ("nlist", "m", "refine", "refine_bits", "rotate_to")
        settings = {name: getattr(self, name) for name in names if getattr(self, name)}
        settings |= {"dtype": torch.half} if self.codes == "Flat" else {"bits": self.bits}
        settings |= {"nprobe": self.nprobe} if self.nlist else {}
        kind = getattr(nn, f"{'IVF' if self.nlist else ''}{self.codes}Index")
        index = kind(data.base.shape[1], metric=self.metric or data.metric, **settings, **others)
        return index.to(data.base.device)

    def build(self, data: Corpus) -> Index:
        index = self.empty(data).fit(self.training_rows(data), progress=False)
        index.add(data.base, progress=False)
        return index

    @property
    def faiss_name(self) -> str:
        """Faiss's fastest PQ index of this layout: not polysemous, and FastScan for 4 bits."""
        codes = f"PQ{self.m}x4fsr" if self.bits == 4 else f"PQ{self.m}x{self.bits}np"
        return f"IVF{self.nlist},{codes}" if self.nlist else codes

    def build_faiss(self, data: Corpus) -> object:
        index = build_faiss(self.faiss_name, data, self.training_rows(data))
        if self.nlist:
            index.nprobe = self.nprobe
        return index


index = cache(Layout.build)
faiss_index = cache(Layout.build_faiss)
IVF, FLAT = Layout(1024, 32), Layout(0, 32)


def build_faiss(description: str, data: Corpus, training_rows: Tensor) -> Any:
    faiss = load_faiss()
    metric = faiss.METRIC_L2 if data.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    index = faiss.index_factory(data.base.shape[1], description, metric)
    index.train(training_rows.numpy())
    index.add(data.base.numpy())
    return index


@cache
def load_faiss():
    """Faiss on as many threads as torch. Only the CPU rows need it installed."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    print(f"Faiss {faiss.__version__}: {faiss.get_compile_options()}")
    return faiss
