"""knn, pq_search and ivfpq_search against the reference.

Few queries take a streaming scan and many take a bound-and-verify path, so most sizes come in both.
"""

from dataclasses import replace

import pytest
import torch

import reference
from ops.checks import assert_within
from ops.inputs import KINDS, both_metrics, cases
from ops.searches import (
    Search,
    assert_queries,
    check_probe_and_search,
    check_search,
    search_arguments,
)

SEARCHES = ["knn", "pq_search", "ivfpq_search"]
every_search = pytest.mark.parametrize("op", SEARCHES)
FEW, MANY = Search(q=3, n=5003, m=8, dsub=4), Search(q=70, n=5003, m=8, dsub=4)


def few_and_many(*changes):
    return [replace(base, **change) for change in changes for base in (FEW, MANY)]


def with_metrics_in_turn(values):
    """Each case under one metric, where both would only repeat the same loads and selection."""
    pairs = [(case, ("l2", "ip")[number // 2 % 2]) for number, case in enumerate(values)]
    return pytest.mark.parametrize(("case", "metric"), pairs, ids=str)


@both_metrics
@cases(few_and_many(*({"data": kind} for kind in KINDS)))
@every_search
def test_kinds_of_data(op, case, metric, backend):
    check_search(op, case, metric, backend)


@with_metrics_in_turn(
    few_and_many(
        *({"m": 5, "dsub": dsub, "n": 2001} for dsub in (1, 2, 3, 4, 5, 7, 8, 12, 16, 32, 97)),
        *({"m": 12, "dsub": dsub, "n": 2001, "data": "normal"} for dsub in (2, 1, 4, 3, 16, 8)),
        *({"m": m, "dsub": 2, "n": 1500} for m in (1, 3, 16, 32, 64, 96, 208)),
        *({"m": 7, "bits": bits, "n": 2001} for bits in (1, 2, 4, 6, 10, 16)),
        *({"m": 32, "dsub": 2, "bits": bits, "data": "normal"} for bits in (1, 2, 4, 6, 10)),
        {"m": 64, "dsub": 2, "bits": 4},
        {"m": 16, "dsub": 4, "bits": 4, "data": "near_ties"},
        {"m": 96, "dsub": 8, "n": 1100, "data": "normal"},
        {"m": 96, "dsub": 16, "n": 1100},
        {"m": 1, "dsub": 130, "bits": 12, "n": 1100},
    )
)
@pytest.mark.parametrize("op", ["pq_search", "ivfpq_search"])
def test_code_shapes(op, case, metric, backend):
    check_search(op, case, metric, backend)


@with_metrics_in_turn(
    few_and_many(
        *(
            {"m": 1, "dsub": width, "bits": 12, "n": 1100}
            for width in (1, 2, 7, 17, 100, 384, 1536)
        ),
        *({"m": width, "dsub": 1, "n": 1100, "data": "normal"} for width in (3, 16, 96, 128, 768)),
    )
)
def test_knn_widths(case, metric, backend):
    check_search("knn", case, metric, backend)


@with_metrics_in_turn([Search(2, 300, 82, 100), Search(24, 1030, 1025, 8, bits=4)])
@every_search
def test_very_wide(op, case, metric, backend):
    check_search(op, case, metric, backend)


@with_metrics_in_turn(
    few_and_many(
        *({"k": k} for k in (0, 1, 33, 100, 1024, 2049, 5010)),
        {"k": 10_000, "n": 17_000, "m": 2},
        {"k": 100, "data": "normal"},
        {"k": 2049, "data": "equal_rows"},
        {"k": 5010, "data": "inf"},
        {"k": 5010, "data": "nan"},
        *({"n": n} for n in (0, 1, 9, 33, 257, 1024)),
        *({"mask": mask} for mask in ("none", "few", "half", "tail")),
        {"mask": "half", "k": 300, "data": "normal"},
        {"dtype": torch.float16, "data": "normal"},
        {"dtype": torch.bfloat16, "data": "normal"},
        {"shift": True, "mask": "half", "m": 16},
        {"shift": True, "dtype": torch.float16},
    )
)
@every_search
def test_k_rows_masks_and_dtypes(op, case, metric, backend):
    check_search(op, case, metric, backend)


@cases([Search(q, 2500, 8, 4, data="normal") for q in (1, 2, 8, 15, 16, 17, 33, 64, 129, 600)])
@every_search
def test_batch_sizes(op, case, backend):
    check_search(op, case, "l2", backend)


@with_metrics_in_turn(
    few_and_many(
        *({"layout": layout, "lists": 16, "nprobe": 9} for layout in ("even", "skewed")),
        *({"probes": probes} for probes in ("untidy", "same")),
        {"probes": "untidy", "nprobe": 40, "k": 200},
        *({"nprobe": nprobe} for nprobe in (0, 1, 6)),
        {"lists": 1, "nprobe": 1},
        {"lists": 300, "nprobe": 3, "k": 100},
        {"lists": 1500, "nprobe": 1500},
        {"lists": 200, "nprobe": 2100, "probes": "untidy", "layout": "skewed"},
    )
)
def test_lists_and_probes(case, metric, backend):
    check_search("ivfpq_search", case, metric, backend)


@with_metrics_in_turn(
    few_and_many(
        *({"nprobe": nprobe} for nprobe in (0, 1, 9)),
        *({"k": k} for k in (0, 1, 5010)),
        {"k": 17_000, "n": 30_000, "m": 2, "nprobe": 6},
        {"n": 0},
        {"lists": 1500, "nprobe": 100, "mask": "half"},
        *({"data": kind} for kind in ("normal", "equal_rows", "nan")),
    )
)
def test_probe_and_search(case, metric, backend):
    check_probe_and_search(case, metric, backend)


@with_metrics_in_turn(
    [
        Search(1, 100_000, 8, 2),
        Search(200, 20_000, 16, 2, k=100, data="normal", lists=40, nprobe=8),
        Search(2, 100_000, 16, 2, bits=4, k=100, data="normal"),
        Search(200, 20_000, 16, 2, bits=4, data="near_ties", lists=40, nprobe=8),
    ]
)
@every_search
def test_many_rows(op, case, metric, backend):
    check_search(op, case, metric, backend)


LARGE = Search(q=300, n=60_000, m=16, dsub=4, lists=64, nprobe=16)
WIDE = replace(LARGE, m=40, dsub=8, lists=8, nprobe=4)


@pytest.mark.cuda
@with_metrics_in_turn(
    [
        Search(2000, 200_000, 16, 2, data="normal", lists=256, nprobe=16),
        Search(1, 200_000, 32, 4, data="normal", lists=256, nprobe=32),
        Search(500, 100_000, 96, 8, data="normal", lists=64, nprobe=8),
        Search(7, 200_000, 32, 4, k=1024, lists=256, nprobe=32),
        Search(1000, 100_000, 32, 4, k=100, data="normal", lists=128, nprobe=32),
        Search(64, 200_000, 32, 4, lists=256, nprobe=8),
        *(replace(LARGE, data=kind) for kind in KINDS),
        *(replace(LARGE, k=k) for k in (1, 1024, 10_000)),
        *(replace(LARGE, mask=mask, data="normal") for mask in ("few", "half")),
        replace(LARGE, layout="skewed", probes="untidy"),
        replace(LARGE, probes="same", dtype=torch.float16),
        replace(LARGE, bits=4, m=64, dsub=2),
        replace(LARGE, bits=10, m=25),
        replace(LARGE, data="near_ties", k=30),
        *(replace(WIDE, data=kind) for kind in KINDS),
        replace(WIDE, data="normal", mask="half"),
    ]
)
@every_search
def test_large(op, case, metric):
    arguments = search_arguments(op, case, metric, "cuda")
    found = getattr(torch.ops.torchpq, op)(*arguments)
    for chosen in torch.arange(case.q, device="cuda").split(2**25 // case.n):
        assert_queries(op, arguments, found, chosen)


@both_metrics
@cases([replace(base, k=60, data="normal") for base in (FEW, MANY)])
@pytest.mark.parametrize("op", ["knn", "pq_search"])
def test_copies_of_a_row_tie_wherever_they_lie(op, case, metric, backend):
    *leading, rows, k, metric, _ = search_arguments(op, case, metric, backend)
    period, copies = 251, 20
    scores, found = getattr(torch.ops.torchpq, op)(
        *leading, rows[:period].repeat(copies, 1), k, metric
    )
    steps = torch.arange(k, device=backend) % copies * period
    assert_within(found, found[:, ::copies].repeat_interleave(copies, 1) % period + steps)
    assert_within(scores, scores[:, ::copies].repeat_interleave(copies, 1))


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("k", [10, 300])
def test_each_row_better_than_the_last(queries, k, backend):
    """No running threshold ever rules a row out."""
    points = torch.arange(30_000.0, device=backend)[:, None].expand(-1, 4)
    arguments = torch.ones(queries, 4, device=backend), points, k, "ip"
    assert_within(torch.ops.torchpq.knn(*arguments), reference.knn(*arguments))


@pytest.mark.parametrize("queries", [1, 40])
def test_scores_that_overflow_precede_empty_slots(queries, backend):
    points = torch.full((2000, 1), 1e30, device=backend)
    points[1500] = 2
    mask = torch.arange(2000, device=backend) % 750 == 0
    found = torch.ops.torchpq.knn(torch.zeros(queries, 1, device=backend), points, 4, "l2", mask)
    assert_within(found, ([[4, *[torch.inf] * 3]] * queries, [[1500, 0, 750, -1]] * queries))
