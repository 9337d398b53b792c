"""Conditions, exclusions and widening in the searches of an index, against brute force."""

import math
from dataclasses import replace

import pytest
import torch

from ops.checks import assert_within
from ops.filters import KINDS, ROUNDING, SHAPES, TESTS, Filter, Index
from ops.inputs import every_metric, shifted, strided
from ops.scans import cuda_scan

every_shape = pytest.mark.parametrize(("kind", "lists"), SHAPES)
flat_and_inverted = pytest.mark.parametrize("lists", [0, 24])
few_and_many = pytest.mark.parametrize("queries", [1, 3, 70])
shared_or_own = pytest.mark.parametrize("shared", [True, False], ids=["shared", "own"])

# Neighbours that float32 or 32 bits would confuse, and the ends of each range.
INTEGERS = [0, 1, -1, 2, 3, 6, 2**24, 2**24 + 1, 2**32, 2**32 + 1, 2**62 + 2, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1, 1 + 2**-23, -1, 2**-149, 19.99]


def drawn(pool, *shape):
    return pool[torch.randint(len(pool), shape)]


def values_for(index, shared, pool, width):
    return drawn(pool, width) if shared else drawn(pool, len(index.queries), width)


@shared_or_own
@pytest.mark.parametrize(
    ("test", "pool"),
    [pytest.param(test, INTEGERS, id=f"int64 {test}") for test in TESTS]
    + [pytest.param(test, FLOATS, id=f"float32 {test}") for test in list(TESTS)[:8]],
)
def test_each_test_on_awkward_values(test, pool, shared, backend):
    pool, width = torch.tensor(pool), 3 if test.endswith("in") else 1
    for lists in (0, 24):
        index = Index("points", lists, 2 if shared else 60, rows=701)
        column = drawn(pool, index.rows)
        choices = [pool.roll(-first)[:width] for first in range(len(pool))]
        for values in choices if shared else [values_for(index, shared, pool, width)]:
            index.check_search(Filter([(column, test, values)]), backend, k=30)


@shared_or_own
@pytest.mark.parametrize("width", [0, 1, 16, 17, 33, 2500])
@pytest.mark.parametrize("test", ["in", "not in"])
@pytest.mark.parametrize("awkward", [INTEGERS, FLOATS], ids=["int64", "float32"])
def test_sets_of_any_length(awkward, test, width, shared, device):
    awkward = torch.tensor(awkward)
    pool = torch.cat([awkward, torch.arange(width).to(awkward.dtype) * 2**20 + 64])
    for lists in (0, 24):
        index = Index("scalar8", lists, 9, rows=1500)
        column = drawn(pool, index.rows).where(torch.rand(index.rows) < 0.8, drawn(awkward, 1500))
        values = values_for(index, shared, pool, width)
        values[..., width * 3 // 4 :] = values[..., :1]  # padding
        counts = index.check_search(Filter([(column, test, values)]), device, k=40)
        assert device != "cpu" or bool(counts["hashed_sets"]) == (width > 16)


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("member", [0.0, -0.0, math.nan])
def test_a_set_has_one_zero_and_no_nan(member, width, device):
    index = Index("points", 24, 70, rows=2000)
    column = torch.arange(1.0, 2001)
    column[:90] = torch.tensor([0.0, -0.0, math.nan]).repeat(30)
    values = torch.tensor([member, *range(-1, -width, -1)])
    for own in (values, values.repeat(70, 1)):
        where = Filter([(column, "in", own)])
        assert index.passing(where)[0].sum() == (0 if math.isnan(member) else 60)
        index.check_search(where, device, k=90)


@every_metric
@few_and_many
@every_shape
def test_every_kind_of_row(kind, lists, queries, metric, backend):
    index = Index(kind, lists, queries, metric=metric)
    index.check_search(index.mixed_filter(), backend)


@shared_or_own
@pytest.mark.parametrize("passing", [2, 0.3, 0.03, 0.002, 0])
@every_shape
def test_any_share_of_the_rows(kind, lists, passing, shared, device):
    index = Index(kind, lists, 40, metric="ip" if shared else "l2")
    for k in (1, 10, 150):
        index.check_search(Filter([index.share(passing, shared)]), device, k)


@shared_or_own
@pytest.mark.parametrize("width", [0, 1, 16, 700])
@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize(
    ("kind", "lists"), [("pq", 24), ("scalar8", 24), ("points", 0), ("bits", 0)]
)
def test_exclusion(kind, lists, widens, width, shared, device):
    index = Index(kind, lists, 20)
    exclude = index.best_ids(width)
    index.check_search(Filter(exclude=exclude[0] if shared else exclude, widens=widens), device)


@few_and_many
@pytest.mark.parametrize("allowed", [5, 100, 2000])
@every_shape
def test_ids_allowed_for_each_query(kind, lists, allowed, queries, device):
    index = Index(kind, lists, queries)
    allow = drawn(index.ids, queries, allowed)
    allow = allow.where(torch.arange(allowed) <= torch.randint(allowed, (queries, 1)), -1)
    index.check_search(Filter([(index.ids, "in", allow)], exclude=allow[:, :2]), device)


def test_as_many_conditions_as_are_allowed(device):
    index = Index("pq", 24, 10)
    where = [index.share(1.3 if number % 2 else 0.98, number % 2 == 0) for number in range(64)]
    index.check_search(Filter(where), device)


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(
    ("nprobe", "k"), [(0, 20), (1, 60), (4, 30), (4, 400), (99, 30), (120, 30)]
)
@pytest.mark.parametrize("sort", ["mask", "shared", "own", "tenants", "whole_lists"])
def test_the_rule_of_widening(sort, nprobe, k, metric, device):
    """Points are unrelated to their centroids, so one list more or less changes most results."""
    index = Index("points", 100, 40, metric=metric, nprobe=nprobe)
    for passing in (0.9, 0.3, 0.06, 0.01):
        list_of = torch.bucketize(torch.arange(3000), index.bounds[0].sort().values, right=True)
        where = {
            "mask": Filter(mask=torch.rand(3000) < passing),
            "shared": Filter([index.share(passing, shared=True)]),
            "own": Filter([index.share(passing)], exclude=index.best_ids(100)),
            "tenants": Filter([index.tenants(round(1 / passing))]),
            "whole_lists": Filter([(list_of, "in", torch.randint(100, (40, int(100 * passing))))]),
        }[sort]
        index.check_search(where, device, k)


@pytest.mark.parametrize("passing", [0.6, 0.2])
def test_widening_counts_long_lists_to_their_end(passing, device):
    index = Index("points", 10, 12, rows=50_000, nprobe=1)
    index.check_search(Filter([index.share(passing)]), device, k=30)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_rows_in_the_farthest_list_fill_all_slots(kind, device):
    index = Index(kind, 24, 1)
    sizes = index.bounds.diff(dim=0)[0]
    farthest = index.list_costs()[0].where(sizes >= 10, -math.inf).argmax()
    start, end = index.bounds[:, farthest]
    where = Filter([(torch.arange(3000), ">=", start[None]), (torch.arange(3000), "<", end[None])])
    rows = index.op("search")(**index.arguments(where, device, k=10))[1]
    assert ((rows >= start) & (rows < end)).all()
    narrow = index.arguments(replace(where, widens=False), device, k=10)
    assert (index.op("search")(**narrow)[1] == -1).all()


def test_a_query_with_a_nan_finds_nothing_and_spoils_no_other(device):
    index = Index("scalar8", 24, 30)
    where = index.mixed_filter()
    index.queries[4, 2] = math.nan
    index.check_search(where, device)


@pytest.mark.parametrize(("rows", "k"), [(0, 5), (1, 5), (63, 100), (65, 5), (500, 0)])
@every_shape
def test_few_rows(kind, lists, rows, k, device):
    index = Index(kind, lists, 60, rows)
    where = [index.share(0.9, shared=True), index.tenants(2)]
    index.check_search(Filter(where, exclude=index.ids[:3]), device, k)


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(("refine", "bits"), [(4, 16), (60, 8)])
@every_shape
def test_refinement_widens_for_its_candidates(kind, lists, refine, bits, metric, device):
    index = Index(kind, lists, 20, metric=metric).add_vectors(bits)
    index.check_search(index.mixed_filter(), device, refine=refine)


@every_metric
@pytest.mark.parametrize(("queries", "bits"), [(2, 16), (70, 16), (2, 8), (70, 8)])
@pytest.mark.parametrize(("kind", "lists"), [("pq", 24), ("scalar4", 0), ("bits", 0)])
def test_refining_all_rows(kind, lists, queries, bits, metric, backend):
    index = Index(kind, lists, queries, 1500, metric).add_vectors(bits)
    where = replace(index.mixed_filter(), widens=False)
    index.check_search(where, backend, k=20, refine=2, refines_all=True)


def test_refining_all_rows_probes_by_the_rotated_queries(device):
    index = Index("points", 24, 9).add_vectors(16)
    where = Filter(widens=False)
    wanted = index.op("search")(**index.arguments(where, device, k=9, refines_all=True))
    rotation = torch.cat([torch.eye(16).flip(0), torch.zeros(3, 16)])
    rotated = {"points": index.points @ rotation.T, "centroids": index.centroids @ rotation.T}
    arguments = index.arguments(where, device, k=9, refines_all=True, rotation=rotation, **rotated)
    assert_within(index.op("search")(**arguments), wanted)


def test_refinement_in_batches_keeps_each_query_with_its_values(device):
    """The candidates of all queries do not fit the scratch memory at once."""
    index = Index("bits", 0, 400, rows=40_000).add_vectors(8)
    where = Filter([index.tenants(1000), index.share(0.9)], exclude=drawn(index.ids, 400, 3000))
    where.where[0][2][-20:] = 5
    search = index.op("search")
    batched = search(**index.arguments(where, device, k=10, refine=4000))
    assert_within(batched, search(**index.arguments(where, device, k=10, refine=100)))


@every_shape
def test_the_batch_changes_nothing(kind, lists, device):
    index = Index(kind, lists, 80, metric="cosine")
    index.queries += torch.randn_like(index.queries)
    for where in (index.mixed_filter(), Filter([index.tenants(40), index.share(0.7)])):
        together = index.op("search")(**index.arguments(where, device, k=10))
        for chosen in (slice(0, 1), slice(41, 42), slice(70, 75)):
            alone = index.op("search")(**index.arguments(where, device, chosen, k=10))
            slack = ROUNDING * index.rounds_by_path(device)
            assert_within(alone, [x[chosen] for x in together], slack)


@pytest.mark.parametrize("threads", [1, 2, 7])
@flat_and_inverted
def test_any_number_of_threads(lists, threads, set_threads):
    index = Index("scalar8", lists, 150, rows=9000)
    filters = index.mixed_filter(), Filter([index.tenants(50)]), Filter([index.share(0.01)])
    set_threads(threads)
    for where in filters:
        index.check_search(where, "cpu")
        index.check_count(where, "cpu")


@pytest.mark.parametrize("layout", [shifted, strided])
def test_any_strides_and_offset(layout, backend):
    index = Index("pq", 24, 20)
    where = Filter([index.share(0.5), index.tenants(2)], exclude=index.best_ids(30))
    arguments = index.arguments(where, backend, k=10)
    laid_out = {name: [*map(layout, arguments[name])] for name in ("columns", "values")}
    laid_out["exclude"] = layout(arguments["exclude"])
    assert_within(index.op("search")(**arguments | laid_out), index.op("search")(**arguments))


def test_leading_dimensions_and_expanded_values(device):
    index = Index("pq", 24, 6)
    column, _, _ = index.share(0)
    by_row, by_column = torch.rand(2, 1, 1), torch.rand(1, 3, 1) / 4
    small = [x.to(device) for x in (by_row, by_column, column[:20], index.best_ids(9)[0])]
    *values, exclude = (x.expand(2, 3, -1) for x in small)
    tests = "<", ">", "not in"
    flat = [(column, test, x.reshape(6, -1).clone()) for test, x in zip(tests, values, strict=True)]
    arguments = index.arguments(Filter(flat, exclude=exclude.reshape(6, -1).clone()), device, k=10)
    shaped = {"queries": arguments["queries"].view(2, 3, -1), "values": values, "exclude": exclude}
    wanted = [x.view(2, 3, 10) for x in index.op("search")(**arguments)]
    assert_within(index.op("search")(**arguments | shaped), wanted)
    nothing = index.arguments(Filter(flat), device, slice(0, 0), k=10)
    assert index.op("search")(**nothing)[0].shape == (0, 10)


CPU_METHODS = [
    *[(kind, "exact") for kind in ("pq", "points", "scalar8")],
    *[("pq", "lookup"), ("pq", "product"), ("points", "product")],
    *[("scalar8", "integers"), ("scalar4", "integers")],
    *[("bits", method) for method in ("wide_bits", "narrow_bits", "bits_in_lanes")],
]


def index_for_method(kind, method, lists, metric):
    code_bytes = 70 if method == "wide_bits" else 8
    return Index(kind, 0 if kind == "bits" else lists, 14, 5000, metric, code_bytes=code_bytes)


@pytest.mark.parametrize(("lists", "metric"), [(0, "l2"), (24, "l2"), (24, "ip"), (0, "cosine")])
@pytest.mark.parametrize(("kind", "method"), CPU_METHODS)
def test_each_cpu_method(kind, method, lists, metric, cpu_backend):
    index = index_for_method(kind, method, lists, metric)
    for where in (index.mixed_filter(), Filter([index.share(0.01)])):
        counts = index.check_search(where, "cpu", method=method)
        assert counts[method] and not counts["listed"], counts


@every_metric
@pytest.mark.parametrize("dim", [16, 100])
@pytest.mark.parametrize(
    ("kind", "method"), [pair for pair in CPU_METHODS[:8] if "lookup" not in pair]
)
def test_a_cpu_method_keeps_to_the_rows_that_a_query_chooses(
    kind, method, dim, metric, cpu_backend, one_thread
):
    """With and without gaps in the tile, beside queries that take all of it. More threads would
    leave each scan too few queries to choose for."""
    index = Index(kind, 6, 20, 4000, metric, dim=dim)
    column, test, values = index.share(0.1)
    values[::4], values[1] = 0.9, 0.002
    for mask in (None, torch.rand(4000) < 0.6):
        where = Filter([(column, test, values)], mask, index.ids[::9])
        assert index.check_search(where, "cpu", method=method)["chosen"]
        assert index.check_count(where, "cpu", method=method)["chosen"]


@pytest.mark.parametrize("widens", [False, True])
@every_shape
def test_many_queries_of_one_tenant(kind, lists, widens, device):
    index = Index(kind, lists, 60, metric="ip").add_vectors(8)
    column, test, values = index.tenants(3)
    values[::7, 0] = torch.arange(2, 11)  # These have few queries each, or no rows.
    shops = torch.randint(2, (3000,)).float(), "==", torch.arange(60.0)[:, None] % 2
    where = Filter(
        [index.share(0.7), (column, test, values), shops], None, index.best_ids(20), widens
    )
    for counts in (
        index.check_search(where, device),
        index.check_search(where, device, refine=3),
        index.check_count(where, device),
        index.check_count(where, device, refines_all=True),
    ):
        assert device != "cpu" or counts["tenants"] > 3


@every_metric
@every_shape
def test_the_cpu_scores_a_few_passing_rows_without_a_scan(kind, lists, metric, cpu_backend):
    index = Index(kind, lists, 12, 5000, metric)
    where = Filter([index.share(0.01)], exclude=index.ids[::2])
    counts = index.check_search(where, "cpu", method="listed")
    assert counts["censused"] == 12
    probed = index.scores(replace(where, exclude=None), 10 + len(where.exclude), "cpu")
    assert counts["listed"] == (~probed.isnan()).sum()


@pytest.mark.parametrize("method", ["listed", "integers", ""])
@flat_and_inverted
def test_the_cpu_finds_the_tenants_of_a_batch_in_one_pass(lists, method):
    index = Index("scalar8", lists, 90)
    column, test, values = index.tenants(200)
    column[::3], values[::30] = 0, 0  # too common for that
    where = Filter([index.share(0.9, True), (column, test, values), index.share(0.7)])
    counts = index.check_search(where, "cpu", method=method)
    assert counts["posted"] == (values != 0).sum()


def test_the_cpu_ranks_more_lists_as_it_needs_them():
    index = Index("points", 100, 10, nprobe=2)
    assert index.check_search(Filter([index.share(0.2)]), "cpu")["ranked_again"]


def test_the_cpu_tests_shared_conditions_once_and_in_the_probed_lists_alone(one_thread):
    for queries, most in ((1, 15_000), (60, 50_200)):
        index = Index("points", 100, queries, rows=50_000)
        counts = index.check_search(Filter([index.share(0.9, shared=True)]), "cpu")
        assert 0 < counts["tested_once"] <= most


@pytest.mark.parametrize("kind", ["scalar8", "bits"])
def test_a_sampled_threshold_heeds_the_filter(kind, device):
    index = Index(kind, 0, 6, rows=30_000)
    column, test, values = index.share(0.3)
    values[0] = 0.001
    where = Filter([index.share(0.7, True), (column, test, values)], exclude=index.best_ids(900))
    counts = index.check_search(where, device, k=200)
    assert device != "cpu" or (counts["sampled"] and counts["fell_back"] <= 1), counts


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("full_pass", "kind", "queries", "dim"),
    [
        ("query_tiles", "points", 300, 16),
        ("row_tiles", "points", 70, 160),
        ("sliced", "pq", 30, 256),
    ],
)
def test_the_bounded_scan_samples_and_keeps_only_rows_that_pass(full_pass, kind, queries, dim):
    index = Index(kind, 0, queries, rows=100_000, dim=dim)
    with cuda_scan("bounded"):
        counts = index.check_search(Filter([index.share(0.05)]), "cuda")
    assert counts[full_pass] and counts["gathered"] + counts["fell_back"] < queries / 10, counts


@pytest.mark.cuda
@every_metric
@pytest.mark.parametrize("queries", [1, 16, 300])
@pytest.mark.parametrize(
    ("scan", "kind", "lists"),
    [("exact", *shape) for shape in SHAPES]
    + [("bounded", *shape) for shape in SHAPES]
    + [("integer", *shape) for shape in SHAPES if shape[0].startswith("scalar")],
)
def test_each_cuda_scan(scan, kind, lists, queries, metric):
    index = Index(kind, lists, queries, 12_000, metric)
    for where in (index.mixed_filter(), Filter([index.tenants(100)])):
        with cuda_scan(scan):
            counts = index.check_search(where, "cuda")
        assert counts[scan], counts
