"""Measures recall on sample queries, and says what that promises for other queries."""

import math

import numpy as np
import torch
from torch import Tensor

from torchpq._build_index.corpus import Corpus
from torchpq._progress import tracked
from torchpq.nn._indexes.ids import is_among
from torchpq.nn._indexes.vector_index import VectorIndex

SHORTFALL = 0.01  # by which unseen queries may fall below the recall asked for
TIES = 32  # rows that may tie with the k-th neighbour, and then count as much as it
BLOCK = 1 << 26  # elements of x in one exact search


def _exact_search(
    corpus: Corpus, queries: Tensor, k: int, progress: bool | None
) -> tuple[Tensor, Tensor]:
    scores, rows = queries[:, :0], queries[:, :0].long()
    step = max(1, BLOCK // corpus.dim)
    for start in tracked(range(0, corpus.count, step), "true neighbours", progress):
        block = corpus[start : start + step]
        new_scores, new_rows = corpus.knn(queries, block, min(k, len(block)))
        scores, order = torch.cat([scores, new_scores], 1).sort(stable=True)
        scores, rows = scores[:, :k], torch.cat([rows, new_rows + start], 1).gather(1, order[:, :k])
    return scores, rows


class Judge:
    """Without ``queries`` it takes rows of the corpus, and makes them behave as unseen ones.

    Such a row may find neither itself nor its copies, and takes no part in a fit: it would draw a
    centroid toward itself and its neighbours.
    """

    def __init__(
        self,
        corpus: Corpus,
        ids: Tensor,
        k: int,
        queries: Tensor | None,
        rng: np.random.Generator,
        progress: bool | None,
    ) -> None:
        self.k, distinct = min(k, corpus.count), len(corpus.group_sizes)
        self._any_answer_is_right = k >= corpus.count or distinct == 1
        if queries is None:
            count = min(max(1024, distinct // 8), 4096, max(64, 2**22 // self.k))
            own = corpus.distinct_rows(count, rng)
            self.queries = corpus[own[:, 0]]
            if distinct == 1:  # nothing else is to be found
                own = torch.full_like(own[:, :1], -1)
        else:
            self.queries = corpus.prepared(queries)
            own = ids.new_full((len(queries), 1), -1)
        every = torch.arange(corpus.count, device=corpus.device)
        others = every[~is_among(every, own.flatten())]
        # With few rows a fit needs them all, and there will be no lists.
        self.is_held_out = 2 * len(others) >= corpus.count and len(others) >= 256
        self.training_rows = others if self.is_held_out else every

        scores, rows = _exact_search(corpus, self.queries, self.k + own.size(1) + TIES, progress)
        is_own = is_among(rows, own)
        order = is_own.byte().argsort(stable=True)[:, : self.k + TIES]
        scores = scores.masked_fill(is_own, math.inf).gather(1, order)
        rows = rows.masked_fill(is_own, -1).gather(1, order)
        self.neighbours = rows[:, : self.k]
        rows = rows.masked_fill(scores > scores[:, self.k - 1, None], -1)
        self._right = ids[rows].masked_fill(rows < 0, -1)
        self._barred = ids[own].masked_fill(own < 0, -1) if queries is None else None

    def recall(self, index: VectorIndex) -> float:
        """The highest recall that ``index`` may be said to reach.

        That is the measured one, or less if the sampling error could exceed ``SHORTFALL``.
        """
        ids = index(self.queries, self.k, exclude=self._barred)[1]
        hits = (is_among(ids, self._right) & (ids >= 0)).sum(1)
        wanted = (self.neighbours >= 0).sum(1)
        found, possible = torch.stack([hits, wanted]).cpu().numpy()
        mean = float(found.sum() / possible.sum())
        if self._any_answer_is_right:
            return mean
        # Three standard errors, and three misses for a sample that is too small to show any.
        error = 3 * (found / possible).std() / math.sqrt(len(found)) + 3 / possible.sum()
        return max(0.0, mean - max(0.0, float(error) - SHORTFALL))
