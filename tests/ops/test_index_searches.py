"""The ops that are the whole search of an index, flat and inverted, against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

import reference
from ops.checks import assert_top_k, assert_within, holds_integers, rounding_slack
from ops.inputs import KINDS, METRICS, cases, every_metric, shifted
from ops.scans import assert_forced_scan_ran, counting
from ops.searches import Search, search_arguments
from ops.test_search import FEW, MANY, few_and_many

INDEX_SEARCHES = ["_search_pq_codes", "_search_points", "_search_scalar_codes"]
ROWS = ["pq", "points", "scalar8", "scalar4"]
every_layout = pytest.mark.parametrize("layout", ["flat", "inverted"])
every_kind = pytest.mark.parametrize("kind", ROWS)
scalar_kinds = pytest.mark.parametrize("kind", ROWS[2:])


def with_metrics_in_turn(values):
    pairs = [(case, METRICS[number // 2 % 3]) for number, case in enumerate(values)]
    return pytest.mark.parametrize(("case", "metric"), pairs, ids=str)


def stored_as(kind, codebook, codes):
    """The op, its arguments that hold the rows, and the rows that those stand for."""
    points = reference.pq_decode(codes, codebook)
    if kind == "pq":
        return "_search_pq_codes", [codebook, codes], points
    if kind == "points":
        return "_search_points", [points], points
    bits, dim = int(kind[-1]), points.shape[1]
    if holds_integers(points) and not (points.abs() > 7).any():  # keeps every score exact
        codes = reference.pack_codes(points.nan_to_num(0).int() % 2**bits, bits)
        scales = points.sum(1) * 0 + 1 + torch.arange(len(points), device=points.device) % 2
    else:
        codes, scales = reference.sq_encode(points, bits)
    if dim * bits % 8:
        codes[:, -1] |= 0xA0  # padding
    rows = reference.sq_decode(codes, scales, dim, bits)
    return "_search_scalar_codes", [codes, scales, bits], rows


def check_index_search(kind, layout, case, metric, device):
    __tracebackhide__ = True
    source = "pq_search" if layout == "flat" else "ivfpq_search"
    queries, *operands, k, _, mask = search_arguments(source, case, metric, device)
    centroids, starts, ends, count = None, None, None, case.n - case.n // 50
    if layout != "flat":
        _, centroids, *operands, starts, ends = operands
    if layout == "centred":
        centroids, starts, ends = centroids[:1], None, None
    op, stored, rows = stored_as(kind, *operands)
    stored = [shifted(x) if case.shift and isinstance(x, torch.Tensor) else x for x in stored]
    ids = torch.randperm(case.n, device=device) + 2**40
    lists = centroids, starts, ends, case.nprobe, count
    with counting() as counts:
        scores, found, found_ids = getattr(torch.ops.torchpq, op)(
            queries, *stored, ids, *lists, k, metric, mask
        )

    if metric == "cosine":
        queries = torch.ops.torchpq._normalize(queries)
    by_sums = metric.replace("cosine", "ip")
    bounds = torch.tensor([[0], [count]])
    probes = torch.zeros(case.q, 1, dtype=torch.int64, device=device)
    if layout == "inverted":
        bounds, probes = (
            (starts, ends),
            torch.ops.torchpq.knn(queries, centroids, case.nprobe, by_sums)[1],
        )
    offsets = centroids
    if centroids is None or kind == "points":
        offsets = rows.new_zeros(len(bounds[0]), rows.shape[1])

    def score(metric, queries, offsets, rows):
        return reference.ivf_scores(queries, probes, offsets, rows, *bounds, metric)

    floats = queries, offsets, rows
    wanted = score(metric, *floats)
    magnitudes = wanted if metric == "l2" else score("ip", *(x.abs() for x in floats))
    if metric == "cosine":
        lengths = score("l2", torch.zeros_like(queries), offsets, rows).sqrt()
        magnitudes = magnitudes / lengths + wanted.abs()
    slack = rounding_slack(
        magnitudes, queries.shape[1], metric != "cosine" and holds_integers(*floats)
    )
    wanted = wanted if mask is None else wanted.masked_fill(~mask, math.nan)
    assert_top_k((scores, found), wanted, slack, k, metric)
    assert_within(found_ids, pad(ids, (0, 1), value=-1)[found])
    assert_forced_scan_ran(counts, case, case.data in ("integers", "normal"))
    return counts


@with_metrics_in_turn(few_and_many(*({"data": kind, "n": 2001} for kind in KINDS)))
@every_layout
@pytest.mark.parametrize("kind", ROWS[1:])
def test_kinds_of_data(kind, layout, case, metric, backend):
    check_index_search(kind, layout, case, metric, backend)


@cases(few_and_many(*({"data": kind, "n": 1001} for kind in KINDS)))
@every_layout
@pytest.mark.parametrize("kind", ROWS[:3])
def test_the_cosine_on_kinds_of_data(kind, layout, case, backend):
    check_index_search(kind, layout, case, "cosine", backend)


@every_metric
@cases([replace(base, data=data, n=2001) for base in (FEW, MANY) for data in ("far", "integers")])
@every_kind
def test_rows_around_one_centre(kind, case, metric, backend):
    check_index_search(kind, "centred", case, metric, backend)


@with_metrics_in_turn(
    few_and_many(*({"m": dim, "dsub": 1, "n": 701} for dim in (1, 7, 12, 17, 64, 100, 385, 1000)))
)
@every_layout
@scalar_kinds
def test_widths(kind, layout, case, metric, backend):
    check_index_search(kind, layout, case, metric, backend)


@with_metrics_in_turn(
    few_and_many(
        *({"k": k, "n": 1500} for k in (0, 1, 300, 1600)),
        *({"n": n} for n in (0, 1, 33)),
        {"mask": "half", "shift": True, "n": 1500},
        {"dtype": torch.float16, "data": "normal", "n": 1500},
    )
)
@every_layout
@every_kind
def test_k_rows_masks_and_dtypes(kind, layout, case, metric, backend):
    check_index_search(kind, layout, case, metric, backend)


@pytest.mark.cuda
@every_metric
@cases(
    [
        Search(1, 200_000, 32, 4, data="normal", lists=256, nprobe=32),
        Search(1, 100_000, 8, 2, k=17_000),
        Search(300, 60_000, 48, 8, data="normal", lists=64, nprobe=16),
        Search(1500, 60_000, 16, 4, data="near_ties", lists=64, nprobe=16, mask="half"),
    ]
)
@every_layout
@every_kind
def test_large(kind, layout, case, metric):
    check_index_search(kind, layout, case, metric, "cuda")
