"""The ops that count the rows within a threshold, against brute force."""

import math

import pytest
import torch

from ops.filters import Filter, Index
from ops.inputs import every_metric
from ops.test_filters import CPU_METHODS, every_shape, few_and_many, index_for_method


@every_metric
@few_and_many
@every_shape
def test_every_kind_of_row(kind, lists, queries, metric, device):
    index = Index(kind, lists, queries, metric=metric)
    for where in (Filter(), index.mixed_filter(), Filter([index.tenants(80)])):
        index.check_count(where, device)


@every_metric
@every_shape
def test_awkward_thresholds(kind, lists, metric, backend):
    thresholds = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 3e38, -3e38, 30.5, -0.5])
    index = Index(kind, lists, 2 * len(thresholds), 1000, metric)
    if kind == "bits":
        index.hashed[:] = index.points[0]
    elif not lists:
        index.queries[:] = index.points[0] * (metric == "l2")  # Some score is 0.
    index.check_count(Filter(), backend, thresholds.repeat(2))


@every_metric
@pytest.mark.parametrize(("queries", "bits"), [(2, 16), (70, 16), (2, 8), (70, 8)])
@pytest.mark.parametrize(("kind", "lists"), [("pq", 24), ("scalar4", 0), ("bits", 0)])
def test_counting_by_the_vectors(kind, lists, queries, bits, metric, device):
    index = Index(kind, lists, queries, 1500, metric).add_vectors(bits)
    index.check_count(index.mixed_filter(), device, refines_all=True)


@pytest.mark.parametrize("rows", [0, 1, 65])
@every_shape
def test_few_rows(kind, lists, rows, device):
    index = Index(kind, lists, 5, rows)
    index.check_count(Filter([index.share(0.8)]), device, torch.full((5,), math.inf))


def test_rows_that_score_nan_are_not_counted(device):
    index = Index("points", 0, 5)
    index.points[::3, 0] = math.nan
    index.check_count(Filter(), device, torch.full((5,), math.inf))


@pytest.mark.parametrize(("lists", "metric"), [(0, "l2"), (24, "ip"), (24, "cosine")])
@pytest.mark.parametrize(("kind", "method"), CPU_METHODS)
def test_each_cpu_method(kind, method, lists, metric, cpu_backend):
    index = index_for_method(kind, method, lists, metric)
    assert index.check_count(index.mixed_filter(), "cpu", method=method)[method]
