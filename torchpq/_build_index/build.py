"""``build_index``: plans a layout for each kind of code, and builds the cheapest ones first."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._arguments import Array, as_array, as_floats, as_tensor, check_width, checked_int
from torchpq._build_index.corpus import Corpus
from torchpq._build_index.costs import PRICES, is_cheaper
from torchpq._build_index.judge import Judge
from torchpq._build_index.layouts import Layout, exact, flat_layouts
from torchpq._build_index.survey import Survey
from torchpq._build_index.tuning import Tuner
from torchpq._inputs import first_bad_row
from torchpq._kmeans import seeded
from torchpq.nn._fitting import subset
from torchpq.nn._indexes.fields import as_values, check_mapping, checked_fields
from torchpq.nn._indexes.vector_index import VectorIndex

# Where a limit may rule the recall out, lists are planned for this one, whatever is asked for. The
# same indexes are then tried for any recall, so the best that an error names can be had.
USUAL_RECALL = 0.95


@torch.no_grad()
def build_index(
    x: Array,
    metric: str = "l2",
    *,
    recall: float = 0.95,
    k: int = 10,
    bytes_per_vector: int | None = None,
    queries: Array | None = None,
    ids: Array | None = None,
    fields: Mapping[str, Array] | None = None,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> VectorIndex:
    """An index that holds ``x [N, dim]``, and is about the fastest to reach ``recall`` at ``k``.

    The choice depends on the data, ``seed`` and the type of device, never on a timing.

    Args:
        x: A tensor on any device or a NumPy array, which may be a memory map.
        metric: ``"l2"`` (squared distance), ``"ip"`` or ``"cosine"``.
        recall: The share of the true ``k`` neighbours to find. Unseen queries get at most 0.01
            less on average. 1 gives an exact index, if ``bytes_per_vector`` allows it.
        k: The number of results, which becomes the index's own.
        bytes_per_vector: A limit on codes, scales and vectors to refine by. If it rules the recall
            out, a ``ValueError`` gives the best one reached.
        queries: Typical queries to measure recall on, if they are unlike the rows of ``x``.
        ids: As in ``add``.
        fields: Values, as in ``add``. Floats declare a float32 field, and others an int64 one.
        device: Where to build and keep the index; by default where ``x`` is.
        progress: Whether to show progress bars; by default on a terminal, for long steps.
    """
    x, rng, k = _checked_vectors(x), seeded(seed), checked_int("k", k, 1)
    device, recall = _checked_device(device, x), _checked_recall(recall)
    count, dim = x.shape
    limit = math.inf
    if bytes_per_vector is not None:
        limit = checked_int("bytes_per_vector", bytes_per_vector, 1)
    if queries is not None:
        queries = _checked_queries(queries, dim, device)
    dtypes, values = _declared_and_checked({} if fields is None else fields, count)
    whole = exact(dim).empty(metric, k, dtypes).to(device)
    given = whole._claim(ids, [count], False)[0]
    ids = torch.arange(count, device=device) if given is None else given

    if recall < 1 or limit < exact(dim).bytes_per_vector:
        corpus = Corpus(x, metric, device, progress)
        judge = Judge(corpus, ids, k, queries, rng, progress)

        def built(layout: Layout) -> VectorIndex:
            # Fresh draws, so that an index does not depend on which were tried before it.
            sample = corpus[subset(judge.training_rows, layout.training_rows, seeded(seed))]
            index = layout.empty(metric, k, dtypes).to(device)
            index.fit(sample, seed=seed, progress=progress).add(x, ids, False, progress, values)
            return index

        if (index := _cheapest(corpus, judge, recall, limit, built, rng)) is not None:
            return index
    whole.add(x, ids, False, progress, values)
    return whole


def _cheapest(
    corpus: Corpus,
    judge: Judge,
    recall: float,
    limit: float,
    built: Callable[[Layout], VectorIndex],
    rng: np.random.Generator,
) -> VectorIndex | None:
    """Or ``None`` for the exact index, which needs no measuring."""
    may_be_exact = exact(corpus.dim).bytes_per_vector <= limit
    survey = Survey(corpus, judge, recall if may_be_exact else USUAL_RECALL, rng)
    flats = flat_layouts(corpus.dim, corpus.count, limit, corpus.fits_half)
    untried = [layout for flat in flats for layout in survey.variants(flat)]
    best, ceiling = None, 0.0
    best_cost = survey.least_cost(exact(corpus.dim)) if may_be_exact else math.inf
    while untried:
        layout = min(untried, key=survey.least_cost)
        if not is_cheaper(survey.least_cost(layout), best_cost):
            break
        untried.remove(layout)
        tuner = Tuner(built(layout), layout, survey, recall)
        if layout.nlist and layout.codes != "product":  # whose fit may turn the centroids
            survey.measure(tuner.index.centroids)
        if is_cheaper(cost := tuner.tune(), best_cost):
            best, best_cost = tuner.index, cost
        ceiling = max(ceiling, tuner.ceiling)
    if best is None and not may_be_exact:
        raise ValueError(
            f"recall={recall} is out of reach with bytes_per_vector={limit}: the best recall "
            f"reached is {math.floor(ceiling * 1000) / 1000:.3f}, allowing for the error of "
            f"{len(judge.queries)} sample queries. Ask for that, or allow more bytes; "
            f"{exact(corpus.dim).bytes_per_vector} reach any recall"
        )
    return best


def _checked_vectors(x: Any) -> Array:
    rows = as_array("x", x)
    if rows.ndim != 2 or 0 in rows.shape:
        raise ValueError(f"x must have shape [N, dim], both at least 1, got {list(rows.shape)}")
    return rows


def _declared_and_checked(
    fields: Any, count: int
) -> tuple[dict[str, torch.dtype], dict[str, Array]]:
    """Their dtypes and values. A bad one must not wait for the first index to be fitted."""
    check_mapping("fields", fields, '{"price": prices}')
    given = {name: as_values(f"field {name!r}", x, False) for name, x in fields.items()}
    likes = {
        name: x.new_empty(0, dtype=torch.float32 if x.is_floating_point() else torch.int64)
        for name, x in given.items()
    }
    values = checked_fields(dict(given), likes, [count], True)
    return {name: x.dtype for name, x in likes.items()}, dict(values)


def _checked_device(device: torch.device | str | int | None, x: Array) -> torch.device:
    if device is None:
        device = x.device if isinstance(x, Tensor) else "cpu"
    device = torch.device(device)
    if device.type not in PRICES:
        raise ValueError(f"device must be the CPU or a CUDA device, got {device}")
    return device


def _checked_recall(recall: Any) -> float:
    if not isinstance(recall, Real) or isinstance(recall, bool):
        raise TypeError(f"recall must be a number, got {recall!r}")
    if not 0 < float(recall) <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, got {recall}")
    return float(recall)


def _checked_queries(queries: Any, dim: int, device: torch.device) -> Tensor:
    given = as_floats("queries", as_tensor("queries", queries))
    check_width("queries", list(given.shape), dim)
    if given.numel() == 0:
        raise ValueError("queries must hold at least one vector; None measures on rows of x")
    rows = given.detach().reshape(-1, dim).to(device)
    if (bad := first_bad_row(rows)) >= 0:
        raise ValueError(f"row {bad} of queries is not finite in float32")
    return rows
