"""Estimates, from rough centroids, how much of an inverted index a query would have to scan."""

import math
from dataclasses import replace
from typing import NamedTuple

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

ROWS_PER_CENTROID = 32
QUERIES, NEIGHBOURS, ROWS = 2048, 16, 16_384  # at most, in the samples that give the estimates


class Plan(NamedTuple):
    """A layout, and what it would need if its codes lost no neighbour."""

    cost: float
    nprobe: int
    layout: Layout


class Survey:
    def __init__(
        self, corpus: Corpus, judge: Judge, recall: float, rng: np.random.Generator
    ) -> None:
        self.corpus, self.judge, self.recall, self.rng = corpus, judge, recall, rng
        chosen = choose(len(judge.queries), QUERIES, rng).to(corpus.device)
        self.queries = judge.queries[chosen]
        neighbours = judge.neighbours[chosen, :: math.ceil(judge.k / NEIGHBOURS)]
        self.is_neighbour = neighbours >= 0
        self.neighbours = corpus[neighbours.flatten().clamp_min(0)]
        self.sample = corpus[choose(corpus.count, ROWS, rng)]
        self.needs: dict[int, tuple[int, float]] = {}

    def plans(self, flat: Layout) -> list[Plan]:
        """For ``flat`` itself and, given the rows for it, for its best number of lists."""
        if not self.judge.is_unseen:
            return [self.plan(flat)]
        nlist = 2 ** round(math.log2(self.corpus.count) / 2)
        # More lists would take long to fit.
        most = min(4 * nlist, len(self.judge.training_rows) // ROWS_PER_CENTROID)
        nlist = min(nlist, 2 ** int(math.log2(most)))
        start = best = self.plan(replace(flat, nlist=nlist))
        for factor in (2, 0.5):
            while 8 <= (nlist := int(best.layout.nlist * factor)) <= most:
                other = self.plan(replace(flat, nlist=nlist))
                if not is_cheaper(other.cost, best.cost):
                    break
                best = other
            if best is not start:
                break
        return [self.plan(flat), best]

    def plan(self, layout: Layout) -> Plan:
        nlist = layout.nlist
        if nlist and nlist not in self.needs:
            self.needs[nlist] = self._need(nlist)
        nprobe, scanned = self.needs[nlist] if nlist else (0, self.corpus.count)
        refined = 2 * self.judge.k if layout.refines else 0
        return Plan(cost(layout, self.corpus, scanned, nprobe, refined), nprobe, layout)

    def _need(self, nlist: int) -> tuple[int, float]:
        """The probes that hold the wanted share of the neighbours, and the rows in those lists."""
        x = self.corpus[subset(self.judge.training_rows, ROWS_PER_CENTROID * nlist, self.rng)]
        centroids = learn_centroids(x, nlist, self.corpus.metric, None, self.rng, False)
        probes = self.corpus.knn(self.queries, centroids, nlist)[1]
        lists = _lists_of(self.neighbours, centroids).view_as(self.is_neighbour)
        ranks = probes.argsort().gather(1, lists)[self.is_neighbour].sort().values
        nprobe = int(ranks[math.ceil(self.recall * len(ranks)) - 1]) + 1
        sizes = _lists_of(self.sample, centroids).bincount(minlength=nlist)
        return nprobe, _scanned(sizes, probes[:, :nprobe]) * self.corpus.count / len(self.sample)

    def cost_of(self, index: VectorIndex, layout: Layout, nprobe: int, refine: int) -> float:
        """As in a plan, but for the lists that ``index`` really has."""
        scanned = float(self.corpus.count)
        if layout.nlist:
            queries = rotated(self.queries, index.rotation)
            probes = self.corpus.knn(queries, index.centroids, nprobe)[1]
            scanned = _scanned(index._storage.ends - index._storage.starts, probes)
        return cost(layout, self.corpus, scanned, nprobe, refine * self.judge.k)


def _scanned(sizes: Tensor, probes: Tensor) -> float:
    return int(sizes[probes].sum()) / len(probes)


def _lists_of(x: Tensor, centroids: Tensor) -> Tensor:
    return torch.ops.torchpq._assign(x, centroids.unsqueeze(0)).flatten().long()
