"""Corpora, true neighbours and indexes, each made once in a run and shared by its rows."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import baselines, corpora
from torchpq.nn import IVFPQIndex, PQIndex

Index = IVFPQIndex | PQIndex
CACHE = Path(__file__).parents[1] / "build" / "corpora"
QUERIES = 10_000


@dataclass(frozen=True, eq=False)
class Corpus:
    base: Tensor
    queries: Tensor
    metric: str = "l2"
    judged: int = 2000  # Recall is over this many queries.


def sift(n: int, seed: int) -> Tensor:
    """Kept on disk, as a million descriptors take a minute on two cores. Their values are bytes."""
    path = CACHE / f"sift-{n}-{seed}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(corpora.sift(n, seed).byte(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return torch.load(path)


def embeddings(n: int, dim: int, device: str, queries: int = QUERIES) -> tuple[Tensor, Tensor]:
    return corpora.embeddings(n, dim, 0, device), corpora.embeddings(queries, dim, 1, device)


@cache
def corpus(name: str, device: str) -> Corpus:
    if name == "sift1m":
        return Corpus(sift(1_000_000, 0).to(device).float(), sift(QUERIES, 1).to(device).float())
    if name == "emb1m":
        return Corpus(*embeddings(1_000_000, 768, device), "ip")
    assert name == "emb20m", name
    return Corpus(*embeddings(20_000_000, 128, device), judged=1000)


@cache
def truth(data: Corpus, k: int) -> Tensor:
    return baselines.exact_neighbours(data.queries[: data.judged], data.base, k, data.metric)


@dataclass(frozen=True)
class Layout:
    """`nlist=0` is a flat index."""

    nlist: int
    m: int
    bits: int = 8
    nprobe: int = 32
    refine: int = 0

    def training_rows(self, data: Corpus) -> Tensor:
        return data.base[: max(262_144, 256 * self.nlist)]

    def empty(self, data: Corpus) -> Index:
        dim, options = data.base.shape[1], {"metric": data.metric, "refine": self.refine}
        if self.nlist:
            index = IVFPQIndex(dim, self.nlist, self.m, self.bits, nprobe=self.nprobe, **options)
        else:
            index = PQIndex(dim, self.m, self.bits, **options)
        return index.to(data.base.device)

    def build(self, data: Corpus) -> Index:
        index = self.empty(data).fit(self.training_rows(data), progress=False)
        index.add(data.base, progress=False)
        return index

    @property
    def faiss_name(self) -> str:
        """Faiss's fastest equivalent: no polysemous training, and FastScan for 4-bit codes."""
        codes = f"PQ{self.m}x4fsr" if self.bits == 4 else f"PQ{self.m}x{self.bits}np"
        return f"IVF{self.nlist},{codes}" if self.nlist else codes

    def build_faiss(self, data: Corpus) -> object:
        faiss = load_faiss()
        metric = faiss.METRIC_L2 if data.metric == "l2" else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(data.base.shape[1], self.faiss_name, metric)
        index.train(self.training_rows(data).numpy())
        index.add(data.base.numpy())
        if self.nlist:
            index.nprobe = self.nprobe
        return index


index = cache(Layout.build)
faiss_index = cache(Layout.build_faiss)
IVF, FLAT = Layout(1024, 32), Layout(0, 32)


@cache
def load_faiss():
    """Faiss on as many threads as torch. Only the CPU rows need it installed."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    print(f"Faiss {faiss.__version__}: {faiss.get_compile_options()}")
    return faiss
