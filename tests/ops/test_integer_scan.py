"""The CUDA scan of scalar codes on the int8 tensor cores, forced at every size."""

import pytest
import torch

import torchpq
from ops.checks import assert_within
from ops.inputs import KINDS, cases, every_metric
from ops.scans import counting, cuda_scan
from ops.searches import Search
from ops.test_index_searches import (
    check_index_search,
    every_layout,
    scalar_kinds,
    with_metrics_in_turn,
)
from ops.test_search import few_and_many

pytestmark = pytest.mark.cuda


def check(kind, layout, case, metric):
    __tracebackhide__ = True
    with cuda_scan("integer"):
        return check_index_search(kind, layout, case, metric, "cuda")


@every_metric
@cases([Search(70, 2001, 8, 4, data=kind) for kind in KINDS])
@pytest.mark.parametrize("layout", ["flat", "centred", "inverted"])
@scalar_kinds
def test_kinds_of_data(kind, layout, case, metric):
    check(kind, layout, case, metric)


@with_metrics_in_turn(
    [
        Search(q, 1501, dim, 1, data="normal")
        for dim in (1, 7, 24, 64, 100, 129, 256, 385, 512, 768, 1000, 1536, 3072)
        for q in (3, 300)
    ]
)
@every_layout
@scalar_kinds
def test_widths(kind, layout, case, metric):
    check(kind, layout, case, metric)


@with_metrics_in_turn(
    few_and_many(
        *({"k": k, "n": 30_001, "data": "normal"} for k in (1, 300, 2048)),
        *({"n": n} for n in (1, 8, 33)),
        *({"mask": mask, "shift": True} for mask in ("half", "few", "tail", "none")),
        {"lists": 300, "nprobe": 128, "layout": "skewed"},
    )
)
@every_layout
@scalar_kinds
def test_k_rows_and_masks(kind, layout, case, metric):
    check(kind, layout, case, metric)


@every_metric
def test_the_bound_rules_most_rows_out(metric):
    case = Search(1500, 60_000, 48, 8, data="normal", lists=64, nprobe=16)
    assert check("scalar8", "inverted", case, metric)["rescored"] < 400 * case.q


def test_masses_of_ties_go_to_the_exact_scan():
    case = Search(5, 30_001, 8, 4, data="zeros", mask="half")
    assert check("scalar8", "flat", case, "l2")["fell_back"] == case.q


def search(queries, codes, scales, lists):
    ids = torch.arange(len(codes), device="cuda")
    with counting() as counts:
        found = torch.ops.torchpq._search_scalar_codes(queries, codes, scales, 8, ids, *lists, 10)
    return found, counts


@pytest.mark.parametrize("cause", ["later_batches", "fell_back"])
def test_more_bounds_than_the_scratch_holds(cause):
    """Queries come in batches if the mean list says so. Otherwise only the device finds out."""
    rows, queries = 2_000_000, torch.randn(1000, 16, device="cuda")
    stored, lists = torchpq.sq_encode(torch.randn(rows, 16, device="cuda")), (None, None, None, 0)
    if cause == "fell_back":
        centroids, edges = torch.full((200, 16), 9.0), torch.full((201,), rows)
        centroids[0], edges[0] = 0, 0
        lists = centroids.cuda(), edges[:-1].cuda(), edges[1:].cuda(), 1
    with cuda_scan("integer"):
        found, counts = search(queries, *stored, (*lists, rows))
    with cuda_scan("exact"):
        assert_within(found, search(queries, *stored, (*lists, rows))[0])
    assert counts[cause] > 0 and counts["fell_back"] < len(queries)
