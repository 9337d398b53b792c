"""What an index's search does before and after its scan: normalising, rotating and refining."""

import math
from dataclasses import dataclass

import pytest
import torch

import reference
from ops.checks import ROUNDING, assert_top_k, assert_within, rounding_slack
from ops.inputs import Case, cases, every_metric, integers, moved, random_bytes, shifted

ops = torch.ops.torchpq


@pytest.mark.parametrize("dim", [1, 7, 64, 385])
def test_normalize(dim, backend):
    x = torch.randn(70, dim) * 10 ** torch.linspace(-40, 37, 70)[:, None]
    x[3] = 0
    wanted = reference._normalize(x)
    x[5, 0], x[6, -1] = math.nan, math.inf
    unit = ops._normalize(x.to(backend)).cpu()
    is_finite = x.isfinite().all(1)
    assert_within(unit[is_finite], wanted[is_finite], (dim + 4) * ROUNDING)
    assert unit[~is_finite].isnan().any(1).all()


@pytest.mark.parametrize(
    ("rows", "dim", "width"), [(1, 1, 1), (3, 33, 65), (131, 100, 7), (70, 384, 200)]
)
def test_rotate(rows, dim, width, backend):
    x, rotation = torch.randn(rows, dim, device=backend), torch.randn(width, dim, device=backend)
    rotated = ops._rotate(shifted(x), shifted(rotation))
    slack = rounding_slack(reference._rotate(x.abs(), rotation.abs()), dim, False)
    assert_within(rotated, reference._rotate(x, rotation), slack)
    assert_within(ops._rotate(x[-1], rotation), rotated[-1], what="a row alone")


@dataclass(frozen=True)
class Refine(Case):
    q: int
    n: int
    dim: int
    each: int
    k: int = 10
    far: bool = False
    shift: bool = False


def check_refine(case, bits, metric, device):
    __tracebackhide__ = True
    center = torch.randn(case.dim) + 5000 * case.far
    queries, scales = torch.randn(case.q, case.dim) + center, torch.randn(case.n)
    vectors = torch.randn(case.n, case.dim).half() if bits == 16 else random_bytes(case.n, case.dim)
    scales[::7], scales[3::50] = 0, math.nan  # ties, and rows that are never returned
    rows = torch.rand(case.q, case.n + 9).argsort(1)[:, : case.each] - 5
    arguments = moved([queries, rows, vectors, scales, center], device)
    queries, rows, vectors, scales, center = arguments
    found = ops._refine(*(map(shifted, arguments) if case.shift else arguments), case.k, metric)

    queries = ops._normalize(queries) if metric == "cosine" else queries
    floats = queries, reference.fine_values(vectors, scales), center

    def score(metric, queries, values, center):
        return reference.candidate_scores(queries, rows, values, center, metric)

    wanted = score(metric, *floats)
    magnitudes = wanted if metric == "l2" else score("ip", *(x.abs() for x in floats))
    magnitudes = torch.full_like(wanted, 2) if metric == "cosine" else magnitudes
    assert_top_k(found, wanted, rounding_slack(magnitudes, case.dim, False), case.k, metric)


@every_metric
@pytest.mark.parametrize("bits", [8, 16])
@cases(
    [
        *(Refine(3, 300, dim, 40) for dim in (1, 7, 100, 384, 1001)),
        Refine(700, 300, 32, 40, far=True),
        Refine(5, 300, 32, 40, shift=True),
        Refine(5, 300, 32, 7),
        Refine(5, 300, 32, 0),
        Refine(5, 0, 32, 4),
        Refine(2, 40_000, 8, 39_000, k=35_000),
    ]
)
def test_refine(case, bits, metric, backend):
    check_refine(case, bits, metric, backend)


def refined_search(queries, points, k, refine):
    rows, dim = points.shape
    ids, flat = torch.arange(rows, device=points.device) + 7, (None, None, None, 0, rows)
    fine = points.half(), points.new_ones(rows), points.new_zeros(dim)
    return ops._search_points(queries, points, ids, *flat, k, "l2", None, None, refine, *fine)


@pytest.mark.parametrize("refine", [1000, 2**62])
def test_candidates_never_outnumber_the_rows(refine, device):
    """Room for k * refine of them would be terabytes."""
    queries, points = integers(40, 8).to(device), integers(1000, 8).to(device)
    found = refined_search(queries, points, 50_000, refine)
    assert_within(found[:2], reference.knn(queries, points, 50_000))


def test_candidates_beyond_the_scratch_come_in_batches(device):
    queries, points = integers(3000, 2, reach=50).to(device), integers(4000, 2, reach=50).to(device)
    scores, rows = ops.knn(queries, points, 4)
    assert_within(refined_search(queries, points, 4, 1000), (scores, rows, rows + 7))
