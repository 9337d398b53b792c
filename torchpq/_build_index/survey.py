"""Estimates how much of an inverted index a query would have to scan, and so what it would cost."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchpq._build_index.corpus import Corpus
from torchpq._build_index.costs import cost, is_cheaper
from torchpq._build_index.judge import Judge
from torchpq._build_index.layouts import Layout
from torchpq.nn._centroids import learn_centroids
from torchpq.nn._fitting import choose, subset
from torchpq.nn._geometry import rotated
from torchpq.nn._indexes.vector_index import VectorIndex

# Rough centroids take a twentieth of the time of a fit, and need up to a third more rows scanned.
ROWS_PER_CENTROID, ITERATIONS = 32, 8
QUERIES, NEIGHBOURS, ROWS = 2048, 16, 16_384  # at most, in the samples that give the estimates
FEWEST_LISTS = 8


def _lists_of(x: Tensor, centroids: Tensor) -> Tensor:
    return torch.ops.torchpq._assign(x, centroids.unsqueeze(0)).flatten().long()


def _mean_rows(sizes: Tensor, probes: Tensor) -> float:
    return int(sizes[probes].sum()) / len(probes)


class Survey:
    def __init__(
        self, corpus: Corpus, judge: Judge, recall: float, rng: np.random.Generator
    ) -> None:
        self.corpus, self.judge, self._recall, self._rng = corpus, judge, recall, rng
        chosen = choose(len(judge.queries), QUERIES, rng).to(corpus.device)
        rows = judge.neighbours[chosen, :: math.ceil(judge.k / NEIGHBOURS)]
        self._queries, self._is_neighbour = judge.queries[chosen], rows >= 0
        self._neighbours = corpus[rows.flatten().clamp_min(0)]
        self._sample = corpus[choose(corpus.count, ROWS, rng)]
        self._needs: dict[int, tuple[int, float]] = {0: (0, corpus.count)}

    def variants(self, flat: Layout) -> list[Layout]:
        """``flat`` itself and, given the rows for it, its best number of lists."""
        if not self.judge.is_held_out:
            return [flat]
        usual = 2 ** round(math.log2(self.corpus.count) / 2)
        allowed = 2 ** int(math.log2(len(self.judge.training_rows) // ROWS_PER_CENTROID))
        most = min(4 * usual, allowed)  # more would take long to fit
        start = best = replace(flat, nlist=min(usual, most))
        for factor in (2, 0.5):
            while FEWEST_LISTS <= (nlist := int(best.nlist * factor)) <= most:
                other = replace(flat, nlist=nlist)
                if not is_cheaper(self.least_cost(other), self.least_cost(best)):
                    break
                best = other
            if best is not start:
                break
        return [flat, best]

    def least_cost(self, layout: Layout) -> float:
        """If its codes lost no neighbour."""
        nprobe, scanned = self.need(layout.nlist)
        refined = 2 * self.judge.k if layout.refines else 0
        return cost(layout, self.corpus, scanned, nprobe, refined)

    def real_cost(self, index: VectorIndex, layout: Layout, nprobe: int, refine: int) -> float:
        scanned = float(self.corpus.count)
        if layout.nlist:
            queries = rotated(self._queries, index.rotation)
            probes = self.corpus.knn(queries, index.centroids, nprobe)[1]
            scanned = _mean_rows(index._storage.ends - index._storage.starts, probes)
        return cost(layout, self.corpus, scanned, nprobe, refine * self.judge.k)

    def need(self, nlist: int) -> tuple[int, float]:
        """The probes that hold the wanted share of the neighbours, and the rows in those lists."""
        if nlist not in self._needs:
            rows = subset(self.judge.training_rows, ROWS_PER_CENTROID * nlist, self._rng)
            x, metric = self.corpus[rows], self.corpus.metric
            self.measure(learn_centroids(x, nlist, metric, None, self._rng, False, ITERATIONS))
        return self._needs[nlist]

    def measure(self, centroids: Tensor) -> None:
        """Takes these for what any index with as many lists would have."""
        nlist = len(centroids)
        probes = self.corpus.knn(self._queries, centroids, nlist)[1]
        lists = _lists_of(self._neighbours, centroids).view_as(self._is_neighbour)
        ranks = probes.argsort().gather(1, lists)[self._is_neighbour].sort().values
        nprobe = int(ranks[math.ceil(self._recall * len(ranks)) - 1]) + 1
        sizes = _lists_of(self._sample, centroids).bincount(minlength=nlist)
        share = _mean_rows(sizes, probes[:, :nprobe]) / len(self._sample)
        self._needs[nlist] = nprobe, share * self.corpus.count
