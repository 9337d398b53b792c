"""Finds the least ``nprobe`` and ``refine`` at which an index reaches a recall."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from torchpq._build_index.layouts import Layout
from torchpq._build_index.survey import Survey
from torchpq.nn._indexes.vector_index import VectorIndex

REFINES = 2, 4, 16, 64


class Setting(NamedTuple):
    cost: float
    nprobe: int  # 0 without lists
    refine: int


def _least(is_enough: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The first of 1 to ``most`` that is enough. Large ones are dear, so it starts at a guess."""
    low, high = 0, guess
    while not is_enough(high):
        if high == most:
            return None
        low, high = high, min(2 * high, most)
    return bisect_left(range(high), True, low + 1, key=is_enough) if high else 0


class Tuner:
    def __init__(self, index: VectorIndex, layout: Layout, survey: Survey, recall: float) -> None:
        self.index, self.layout, self.survey, self.recall = index, layout, survey, recall
        self.ceiling = 0.0  # the highest recall seen with every row scanned

    def tune(self) -> float:
        """Sets the index and returns its cost, which is infinite if the recall is out of reach."""
        best = None
        for refine in REFINES if self.layout.refines else (0,):
            setting = self._setting_for(refine)
            if best and not (setting and setting.cost < best.cost):
                break
            best = setting
        if best is None:
            return math.inf
        cost, nprobe, refine = best
        if refine:
            refine = bisect_left(range(refine), True, 1, key=lambda r: self._reaches(nprobe, r))
        self._set(nprobe, refine)
        return cost

    def _setting_for(self, refine: int) -> Setting | None:
        layout, guess = self.layout, self.survey.need(self.layout.nlist)[0]
        nprobe = _least(lambda nprobe: self._reaches(nprobe, refine), guess, layout.nlist)
        if nprobe is None:
            return None
        return Setting(self.survey.real_cost(self.index, layout, nprobe, refine), nprobe, refine)

    def _reaches(self, nprobe: int, refine: int) -> bool:
        self._set(nprobe, refine)
        recall = self.survey.judge.recall(self.index)
        if nprobe == self.layout.nlist:
            self.ceiling = max(self.ceiling, recall)
        return recall >= self.recall

    def _set(self, nprobe: int, refine: int) -> None:
        if nprobe:
            self.index.nprobe = nprobe
        if refine:
            self.index.refine = refine
