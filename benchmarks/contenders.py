"""Speed at a recall: an index of any library, at its fastest settings that reach the recall.

Every recall is judged on the first half of a corpus's queries. torchpq's rows choose their settings
on the other half. Peers and sweeps choose theirs on the judged half itself, which favours them.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks import baselines, data, failures, measure
from benchmarks.data import Corpus, Layout
from benchmarks.measure import Call

K = 10
Settings = dict[str, Any]
Ladder = list[Settings]  # Each step costs more than the last, and finds more.
Point = dict[str, Any]  # an index, its settings, and what was measured of them


@dataclass(frozen=True)
class Load:
    """`count` queries, `batch` to a call if that is given."""

    count: int
    batch: int = 0
    one_thread: bool = False

    def batches(self, corpus: Corpus) -> tuple[Tensor, ...]:
        return corpus.queries[: self.count].split(self.batch or self.count)

    @property
    def clock(self) -> Callable[[Call, str], float]:
        return measure.one_thread_time if self.one_thread else measure.wall_time


def ladder(name: str, least: int, most: int, **fixed: Any) -> Ladder:
    """Values of one setting, 4% apart."""
    values = {round(2 ** (step / 16)) for step in range(16 * most.bit_length())} | {least, most}
    return [fixed | {name: value} for value in sorted(values) if least <= value <= most]


@cache
def half(corpus: Corpus, judged: bool = True) -> tuple[Tensor, Tensor]:
    """Half of the queries, and their true neighbours."""
    queries = corpus.queries.tensor_split(2)[0 if judged else 1]
    return queries, baselines.exact_neighbours(queries, corpus.base, K, corpus.metric)


class Contender:
    """A built index. It remembers what it has measured, as rows and studies ask the same things."""

    name: str
    bytes_per_vector: float  # without ids
    build_seconds: float

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.device = corpus, corpus.base.device.type
        self._recalls: dict[object, Tensor] = {}
        self._seconds: dict[object, float] = {}

    def ladders(self, batch: int) -> list[Ladder]:
        """The ways to trade speed for recall that are worth trying at this batch size."""
        raise NotImplementedError

    def searcher(self, queries: Tensor, **settings: Any) -> Call:
        """A call that returns scores and ids, until a searcher with other settings is made."""
        raise NotImplementedError

    def call(self, load: Load, settings: Settings) -> Call:
        calls = [self.searcher(part, **settings) for part in load.batches(self.corpus)]
        return lambda: [call() for call in calls]

    def recalls(self, settings: Settings, judged: bool = True) -> Tensor:
        """One for each query."""
        if (key := (str(settings), judged)) not in self._recalls:
            queries, truth = half(self.corpus, judged)
            search = self.searcher(queries, **settings)
            measure.synchronize(self.device)  # A peer has a stream of its own.
            found = torch.as_tensor(search()[1])
            measure.synchronize(self.device)
            self._recalls[key] = baselines.recalls(found.long(), truth).cpu()
        return self._recalls[key]

    def recall(self, settings: Settings) -> float:
        return self.recalls(settings).mean().item()

    def point(self, load: Load, settings: Settings) -> Point:
        if (key := (str(settings), load)) not in self._seconds:
            self._seconds[key] = load.clock(self.call(load, settings), self.device)
        return {
            "index": self.name,
            "settings": settings,
            "ms": self._seconds[key] * 1e3,
            "queries": min(load.count, len(self.corpus.queries)),
            "recall": self.recall(settings),
            "bytes_per_vector": self.bytes_per_vector,
            "build_seconds": self.build_seconds,
        }

    def fastest(self, load: Load, recall: float) -> Point | None:
        """None if no setting reaches the recall."""
        points = []
        for steps in self.ladders(load.batch or load.count):
            with failures.reported(f"{self.name} from {steps[0]}"):
                least = bisect_left(steps, recall, key=self.recall)
                points += [self.point(load, step) for step in steps[least : least + 1]]
        return min(points, key=lambda point: point["ms"], default=None)


class Ours(Contender):
    def __init__(self, corpus: Corpus, layout: Layout) -> None:
        super().__init__(corpus)
        self.name, self.layout = str(layout), layout
        self.index, self.build_seconds = measure.timed(lambda: layout.build(corpus), self.device)

    @cached_property
    def warm_build_seconds(self) -> float:
        """The first build in a process also loads kernels and fills the allocator."""
        again = measure.time_once(lambda: self.layout.build(self.corpus), self.device)
        self.build_seconds = min(self.build_seconds, again)
        return self.build_seconds

    @cached_property
    def bytes_per_vector(self) -> float:
        return bytes_per_vector(self.index)

    def _probing(self, **fixed: int) -> Ladder:
        return ladder("nprobe", 1, self.layout.nlist, **fixed) if self.layout.nlist else [fixed]

    def ladders(self, batch: int) -> list[Ladder]:
        if most := self.layout.refine:
            return [self._probing(refine=refine) for refine in sorted({(most + 1) // 2, most})]
        return [self._probing()]

    def searcher(self, queries: Tensor, **settings: int) -> Call:
        index = self.index
        for name, value in settings.items():
            setattr(index, name, value)
        return lambda: index(queries, K)

    def tune(self, recall: float) -> Settings:
        """The least nprobe that reaches the recall on the half that is not judged, or all lists.

        The margin is the standard error of the difference between the halves.
        """

        def assured(settings: Settings) -> float:
            recalls = self.recalls(settings, judged=False)
            return (recalls.mean() - (2 * recalls.var() / len(recalls)).sqrt()).item()

        steps = self.ladders(1)[-1]
        return steps[bisect_left(steps, recall, hi=len(steps) - 1, key=assured)]


def bytes_per_vector(index: data.Index) -> float:
    """Codes, scales and vectors to refine by: what the state holds of each row, but for its id."""
    state = index.state_dict()
    columns = [x for name, x in state.items() if name != "ids" and x.shape[:1] == (index.ntotal,)]
    return sum(column.nbytes for column in columns) / index.ntotal


@cache
def built(kind: Callable[..., Contender], corpus: Corpus, *arguments: Any) -> Contender | None:
    """Made once in a run. None if that failed."""
    with failures.reported(" ".join(map(str, ["Building", kind.__name__, *arguments]))):
        return kind(corpus, *arguments)
    return None


def format_point(point: Point) -> str:
    settings = " ".join(f"{name}={value}" for name, value in point["settings"].items())
    return (
        f"{point['ms']:9.4g} ms, recall {point['recall']:.4f}, {point['bytes_per_vector']:4.0f} B, "
        f"built in {point['build_seconds']:5.2f} s: {point['index']} {settings}"
    )
