"""The indexes that people run at a high recall: Faiss's on the CPU, and cuVS's on a GPU."""

import math
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import data, measure
from benchmarks.contenders import Contender, K, Ladder, built, ladder
from benchmarks.data import Corpus
from benchmarks.measure import Call


class Faiss(Contender):
    """Built, and its recall measured, on all threads."""

    def __init__(self, corpus: Corpus, description: str) -> None:
        super().__init__(corpus)
        data.load_faiss()
        self.name, self.bytes_per_vector = f"Faiss {description}", corpus.base.shape[1]
        self.index, self.build_seconds = measure.timed(
            lambda: data.build_faiss(description, corpus, corpus.base), self.device
        )

    def searcher(self, queries: Tensor, **settings: int) -> Call:
        index, array = self.index, queries.numpy()
        for name, value in settings.items():
            data.load_faiss().ParameterSpace().set_index_parameter(index, name, value)
        return lambda: index.search(array, K)


class FaissHNSW(Faiss):
    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus, "HNSW32,SQ8")
        self.bytes_per_vector += 4 * self.index.hnsw.neighbors.size() / self.index.ntotal

    def ladders(self, batch: int) -> list[Ladder]:
        return [ladder("efSearch", K, 512)]


class FaissIVF(Faiss):
    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus, f"IVF{data.lists_for(corpus, 8)},SQ8")

    def ladders(self, batch: int) -> list[Ladder]:
        return [ladder("nprobe", 1, self.index.nlist)]


@cache
def load_cuvs() -> tuple[Any, Any]:
    """`cuvs.neighbors`, and resources that allocate from a pool."""
    import cuvs.common
    import cuvs.neighbors
    import rmm

    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=2**32)
    rmm.mr.set_current_device_resource(pool)
    print(f"cuVS {cuvs.__version__}")
    return cuvs.neighbors, cuvs.common.Resources()


class Cuvs(Contender):
    """By l2, which ranks unit vectors as the other metrics do, on float16 vectors.

    Its searches are spared converting the queries and allocating the results.
    """

    id_dtype = torch.int64

    def __init__(self, corpus: Corpus, module: str, **parameters: Any) -> None:
        super().__init__(corpus)
        self.neighbors, self.resources = load_cuvs()
        self.module, self.parameters = getattr(self.neighbors, module), parameters
        # Keeps squared distances within float16, and as a power of two it rounds nothing.
        self.scale = 2.0 ** -round(math.log2(corpus.base.norm(dim=1).max().item()))
        self.vectors = (corpus.base * self.scale).half()
        self.bytes_per_vector = self.vectors[0].nbytes
        settings = self.module.IndexParams(metric="sqeuclidean", **parameters)
        self.index, self.build_seconds = measure.timed(
            lambda: self.module.build(settings, self.vectors, resources=self.resources), self.device
        )

    def ladders(self, batch: int) -> list[Ladder]:
        return [ladder("n_probes", 1, self.parameters["n_lists"] // 2)]

    def _prepare(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries as cuVS takes them, and room for its distances and ids."""
        ids = queries.new_empty(len(queries), k, dtype=self.id_dtype)
        return (queries * self.scale).half(), queries.new_empty(len(queries), k), ids

    def searcher(self, queries: Tensor, k: int = K, **settings: Any) -> Call:
        parameters = self.module.SearchParams(**settings)
        asked, distances, ids = self._prepare(queries, k)
        outputs = {"neighbors": ids, "distances": distances, "resources": self.resources}
        return lambda: self.module.search(parameters, self.index, asked, k, **outputs)


class Cagra(Cuvs):
    name, id_dtype = "CAGRA", torch.uint32

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus, "cagra", build_algo="nn_descent", graph_degree=64)
        self.bytes_per_vector += 4 * self.parameters["graph_degree"]

    def ladders(self, batch: int) -> list[Ladder]:
        # A few queries fill the GPU only with wider steps, or with several blocks each.
        few = batch <= 512
        return [
            ladder("itopk_size", 16, 512, algo="single_cta", search_width=width)
            for width in ((2, 4, 8) if few else (1, 2, 4))
        ] + ([ladder("itopk_size", 32, 512, algo="multi_cta")] if few else [])


class CuvsFlat(Cuvs):
    name = "cuVS IVF-Flat"

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus, "ivf_flat", n_lists=data.lists_for(corpus, 4))


class CuvsSQ(Cuvs):
    name = "cuVS IVF-SQ"

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus, "ivf_sq", n_lists=data.lists_for(corpus, 4))
        self.bytes_per_vector = corpus.base.shape[1]


class CuvsPQ(Cuvs):
    name = "cuVS IVF-PQ"

    def __init__(self, corpus: Corpus) -> None:
        # Fewer lists than the others, as each probe also costs a table.
        sizes = {"n_lists": data.lists_for(corpus, 1), "pq_dim": corpus.base.shape[1] // 4}
        super().__init__(corpus, "ivf_pq", **sizes)
        self.bytes_per_vector += sizes["pq_dim"]

    def ladders(self, batch: int) -> list[Ladder]:
        most = self.parameters["n_lists"] // 2
        return [ladder("n_probes", 1, most, refine=refine) for refine in (3, 6)]

    def searcher(self, queries: Tensor, refine: int, **settings: Any) -> Call:
        halves = {"lut_dtype": np.float16, "internal_distance_dtype": np.float16}
        shortlist = super().searcher(queries, K * refine, **settings, **halves)
        asked, distances, ids = self._prepare(queries, K)
        outputs = {"indices": ids, "distances": distances, "resources": self.resources}
        return lambda: self.neighbors.refine(self.vectors, asked, shortlist()[1], K, **outputs)


def kinds(device: str) -> tuple[type[Contender], ...]:
    if device == "cpu":
        return FaissHNSW, FaissIVF
    return (Cagra, CuvsPQ, CuvsFlat, CuvsSQ) if find_spec("cuvs") else ()


def available(corpus: Corpus) -> list[Contender]:
    return [peer for kind in kinds(corpus.base.device.type) if (peer := built(kind, corpus))]
