"""The CPU's bounds on cosines, scalar codes and pooled rows, held to exact results bit for bit."""

import math
from functools import partial

import pytest
import torch

import torchpq
from ops.checks import assert_within
from ops.cpu_methods import assert_nothing_missed, by_method
from ops.filters import Filter, Index
from ops.inputs import KINDS, make_lists, make_mask, quantized_data, random_bytes, spoil
from ops.scans import counting

ops = torch.ops.torchpq
pytestmark = pytest.mark.usefixtures("cpu_backend")

ROWS = 2100
all_metrics = pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
both_widths = pytest.mark.parametrize("bits", [4, 8])
lone_and_many = pytest.mark.parametrize("count", [1, 23])


def searching(op, queries, *stored, centroids=None, metric="cosine", mask=None):
    """A search of ROWS rows for any k. With several centroids, it probes all lists but one."""
    lists = 1 if centroids is None else len(centroids)
    bounds = make_lists("ragged", lists, ROWS) if lists > 1 else (None, None)
    index = torch.arange(ROWS), centroids, *bounds, lists - 1, ROWS

    def search(k):
        return op(queries, *stored, *index, k, metric, mask)[:2]

    search.probing = {"exact", "product"} if lists > 1 else set()
    return search


def scalar_rows(dim, bits):
    """Values of about 1. The padding bits are random too."""
    return random_bytes(ROWS, math.ceil(dim * bits / 8)), (torch.rand(ROWS) + 1) / 2**bits, bits


def assert_scalars_exact(queries, *stored, must_prune=False, **options):
    search = searching(ops._search_scalar_codes, queries, *stored, **options)
    assert_nothing_missed("integers", search, 10, ROWS, must_prune)


@all_metrics
@both_widths
@lone_and_many
@pytest.mark.parametrize("dim", [2, 3, 16, 31, 33, 64, 127, 200, 900])
def test_scalar_codes_of_any_width(dim, count, bits, metric):
    for lists, mask in [(0, None), (1, "half"), (7, None), (7, "half"), (0, "tail")]:
        assert_scalars_exact(
            torch.randn(count, dim),
            *scalar_rows(dim, bits),
            centroids=torch.randn(lists, dim) / 4 if lists else None,
            metric=metric,
            mask=make_mask(mask, ROWS),
            must_prune=mask is None,
        )


@all_metrics
@both_widths
@lone_and_many
def test_products_of_the_largest_integers(count, bits, metric):
    """They saturate the 16-bit sums of AVX2 unless the query is rounded more coarsely."""
    codes, scales, _ = scalar_rows(64, bits)
    least, most = (0x80, 0x7F) if bits == 8 else (0x88, 0x77)
    codes = torch.where(torch.rand(codes.shape) < torch.rand(ROWS, 1), least, most).byte()
    for sign in (1, -1):
        queries = sign * (1 + torch.rand(count, 64) / 1000)
        signed = scales * torch.randn(ROWS).sign()
        assert_scalars_exact(queries, codes, signed, bits, metric=metric, must_prune=True)


@all_metrics
@both_widths
@pytest.mark.parametrize("vector", ["query", "centroid"])
def test_a_channel_that_rounds_all_others_to_zero(vector, bits, metric):
    """The rows are zero in it, so all that tells them apart is rounding error."""
    codes, scales, _ = scalar_rows(4, bits)
    codes[:, 0] &= 0xF0 if bits == 4 else 0
    queries, centroids = torch.randn(40, 4), torch.randn(1, 4)
    (queries if vector == "query" else centroids)[:, 0] = 300
    assert_scalars_exact(queries, codes, scales * 30, bits, centroids=centroids, metric=metric)


SIZES = [0, 1e-42, 1e-30, 1e-22, 1e-15, 1e-3, 1, 1e3, 3e6, 1e12, 1e19, 1e37]


@all_metrics
@both_widths
@lone_and_many
@pytest.mark.parametrize("size", SIZES)
def test_scalar_codes_of_any_size(size, count, bits, metric):
    codes, scales, _ = scalar_rows(9, bits)
    queries, centroids = torch.randn(count, 9), torch.randn(3, 9)
    centroids[2] = 0  # so that some list is probed, even if the other scores are NaN
    far = centroids[:1] * size
    for x, row_size, centres in [
        (queries * size, size, centroids * size),
        (queries * size, 1, None),
        (queries, size, None),
        (queries, 1, centroids * size),
        (queries + far, 1, centroids + far),
    ]:
        assert_scalars_exact(x, codes, scales * row_size, bits, centroids=centres, metric=metric)


@all_metrics
@both_widths
@lone_and_many
@pytest.mark.parametrize("lists", [0, 5])
def test_scalar_rows_that_are_odd(lists, count, bits, metric):
    codes, scales, _ = scalar_rows(6, bits)
    codes[torch.rand(ROWS) < 0.01] = 0
    codes[100:400], scales[100:400] = codes[0], scales[0]
    queries = torch.randn(count, 6)
    queries[0] = torchpq.sq_decode(codes[0], scales[0], 6, bits)
    centroids = torch.randn(lists, 6) / 10 if lists else None
    for value in (0, -1, 1e-40, 1e30, math.inf, -math.inf, math.nan):
        spoil(scales, value, 3)
        spoil(queries, value, count // 16)
        assert_scalars_exact(queries, codes, scales, bits, centroids=centroids, metric=metric)
    for value in (math.inf, math.nan) if lists else ():
        spoil(centroids, value, 1)
        assert_scalars_exact(queries, codes, scales, bits, centroids=centroids, metric=metric)


@all_metrics
def test_more_queries_than_a_thread_keeps_rounded(metric):
    queries, stored = torch.randn(140_000, 4), scalar_rows(4, 8)
    options = {"metric": metric, "mask": make_mask("tail", ROWS)}
    search = searching(ops._search_scalar_codes, queries, *stored, **options)
    assert_within(by_method("integers", search, 2)[0], by_method("exact", search, 2)[0])


def assert_cosines_exact(method, queries, codebook, codes, must_prune=False, **options):
    """As codes, and for the product as points too."""
    searches = [searching(ops._search_pq_codes, queries, codebook, codes, **options)]
    if method == "product":
        points = torchpq.pq_decode(codes, codebook)
        searches.append(searching(ops._search_points, queries, points, **options))
    for search in searches:
        assert_nothing_missed(method, search, 10, ROWS, must_prune)


each_method = pytest.mark.parametrize(
    ("count", "method"), [(1, "lookup"), (11, "lookup"), (23, "product")]
)


@each_method
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "bits", "dsub"), [(2, 8, 1), (9, 4, 3), (3, 6, 2)])
def test_cosine_bounds(m, bits, dsub, kind, count, method, one_thread):
    data = quantized_data(kind, count, ROWS, m, bits, dsub)
    for lists, mask in [(0, None), (1, "half"), (7, None)]:
        centroids = torch.randn(lists, m * dsub) if lists else None
        options = {"centroids": centroids, "mask": make_mask(mask, ROWS)}
        assert_cosines_exact(method, *data, kind == "normal" and not lists, **options)


@all_metrics
@pytest.mark.parametrize("lists", [0, 1])
def test_far_groups_of_any_metric(lists, metric, one_thread):
    codebook, group = torch.randn(4, 256, 5), torch.randint(2, (ROWS, 1))
    codebook[:, 1::2] += 20_000
    codes = (2 * torch.randint(128, (ROWS, 4)) + group).byte()
    queries = torchpq.pq_decode(codes[:500], codebook) + torch.randn(500, 20)
    options = {"centroids": torch.randn(1, 20) if lists else None, "metric": metric}
    search = searching(ops._search_pq_codes, queries, codebook, codes, **options)
    assert assert_nothing_missed("product", search, 10, ROWS)["parts"] > 0


def far_scalar_groups(bits, metric, rows):
    """An index of two groups, and queries from both."""
    x = torch.randn(rows + 400, 48)
    x += 1000 * torch.randn(48) * x[:, :1].sign()
    index = torchpq.nn.SQIndex(48, bits, metric=metric)
    index.add(x[:rows])
    return index, x[rows:]


@both_widths
def test_far_groups_of_scalar_codes_get_a_grid_each(bits, one_thread):
    index, queries = far_scalar_groups(bits, "l2", 20_000)
    counts = assert_nothing_missed("integers", partial(index, queries), 10, 100)
    assert counts["handed_over"] == 1
    assert counts["parts"] > 20
    assert counts["out_of_reach"] > 10 * len(queries)
    assert counts["rescored"] < 0.4 * len(queries) * index.ntotal / 2


@all_metrics
@pytest.mark.parametrize("step", [1, 3], ids=["all rows", "some rows"])
def test_no_row_is_lost_or_repeated_in_a_handover(step, metric, one_thread):
    """A large k also hands over its sample. A range search counts each row."""
    index, queries = far_scalar_groups(8, metric, 40_000)
    queries, allow = queries[:200], torch.arange(0, index.ntotal, step)
    search = partial(index, queries, allow=allow if step > 1 else None)
    wanted, _ = by_method("exact", search, 300)
    found, counts = by_method("integers", search, 300)
    assert_within(found, wanted)
    assert counts["handed_over"] > 0 and counts["sampled"] > 0
    within = partial(index.range_search, queries, wanted[0][:, 5].median().item(), allow=allow)
    found, counts = by_method("integers", within)
    assert_within(found, by_method("exact", within)[0])
    assert counts["handed_over"] > 0


def test_clean_scalar_codes_are_not_handed_over(one_thread):
    index = torchpq.nn.SQIndex(48)
    index.add(torch.randn(20_000, 48))
    assert not by_method("integers", index, torch.randn(400, 48), 10)[1]["handed_over"]


@each_method
@pytest.mark.parametrize("size", SIZES)
def test_cosines_of_any_size(size, count, method):
    queries, codebook, codes = quantized_data("normal", count, ROWS, 3, 4, 2)
    centroids = torch.randn(3, 6)
    for row_size, centres in [(size, None), (size, centroids * size), (1, centroids * size)]:
        assert_cosines_exact(method, queries, codebook * row_size, codes, centroids=centres)


@each_method
@pytest.mark.parametrize("side", [1, -1])
def test_rows_that_cancel_their_centroid(side, count, method):
    """What is left is short or zero. From one side, no cosine is above zero."""
    queries, codebook, codes = quantized_data("integers", count, ROWS, 2, 4, 2)
    centroids = torch.full((1, 4), 1000.0)
    codebook = codebook.abs() / 64 - 1000
    codebook[:, 0] = -1000
    assert_cosines_exact(method, side * (queries.abs() + 1), codebook, codes, centroids=centroids)


@pytest.mark.parametrize(("width", "outputs"), [(1, 1), (5, 3), (37, 70), (64, 129)])
def test_a_rotated_row_does_not_depend_on_its_batch(width, outputs):
    x, rotate = torch.randn(20, width), partial(ops._rotate, rotation=torch.randn(outputs, width))
    assert_within(torch.stack([rotate(row) for row in x]), rotate(x))


@all_metrics
@pytest.mark.parametrize("lists", [0, 7])
@pytest.mark.parametrize("step", [1, 50], ids=["every row", "few rows"])
def test_rows_with_a_stray_codeword(step, lists, metric):
    codebook, queries, codes = torch.randn(4, 256, 4), torch.randn(40, 16), random_bytes(ROWS, 4)
    codebook[2, 9, 1], queries[0, 9], codes[::step, 2] = -9999, -9999, 9
    centroids = torch.randn(lists, 16) if lists else None
    search = searching(
        ops._search_pq_codes, queries, codebook, codes, centroids=centroids, metric=metric
    )
    counts = assert_nothing_missed("product", search, 10, ROWS, must_prune=step > 1)
    assert counts["strays"] >= ROWS // step // 2


kinds_with_lists = pytest.mark.parametrize("kind", ["pq", "points", "scalar8", "scalar4"])


@all_metrics
@kinds_with_lists
@pytest.mark.parametrize("nprobe", [3, 100])
def test_pooled_rows_keep_to_the_rule_of_widening(nprobe, kind, metric):
    """Rows are unrelated to their centroids, so one list more or less changes most results."""
    index = Index(kind, 100, 120, metric=metric, nprobe=nprobe)
    for where in (
        Filter(mask=torch.rand(3000) < 0.05, exclude=index.best_ids(30)),
        Filter([index.share(0.005, shared=True)]),
        Filter([index.tenants(20)], mask=torch.rand(3000) < 0.8),
    ):
        assert index.check_search(where, "cpu", 30, method="pooled")["pooled"] > 60


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("passing", [0.01, 0.1], ids=["one tile", "several"])
def test_sparse_rows_are_pooled_unasked(passing, threads, set_threads):
    set_threads(threads)
    index = Index("scalar8", 400, 60, rows=20_000, nprobe=30)
    counts = index.check_search(Filter([index.share(passing, shared=True)]), "cpu")
    assert counts["pooled"] == 60
    assert not counts["integers"] and not counts["censused"]


def test_small_tenants_are_pooled_and_a_large_one_is_searched_apart():
    index = Index("scalar8", 400, 220, rows=20_000, nprobe=30, dim=32)
    column, test, values = index.tenants(20)
    column[::2], values[:, 0] = 0, torch.arange(220) % 20
    counts = index.check_search(Filter([(column, test, values)]), "cpu")
    assert counts["tenants"] == 1
    assert counts["posted"] == counts["pooled"] == (values != 0).sum()


def widening(queries, stored, centroids, metric, nprobe=4):
    """A search of scalar codes in which a fifth of the rows pass."""
    bounds, mask = make_lists("ragged", len(centroids), ROWS), torch.rand(ROWS) < 0.2
    index = torch.arange(ROWS), centroids, *bounds, nprobe, ROWS
    search = partial(ops._search_scalar_codes, queries, *stored, *index, 10, metric, mask)
    return partial(search, widens=True)


def assert_pool_exact(search):
    with counting("exact"):
        wanted = search()
    with counting("pooled") as counts:
        assert_within(search(), wanted)
    assert counts["pooled"] > 0


@all_metrics
@pytest.mark.parametrize("size", SIZES)
def test_pooled_rows_of_any_size(size, metric):
    """The sum of a row and its centroid may lose the row, or be far shorter than either."""
    codes, scales, bits = scalar_rows(5, 8)
    queries, centroids = torch.randn(40, 5), torch.randn(30, 5)
    far = centroids[:1] * size
    cancelling = torch.full_like(codes, 64), (1 + scales / 1000) * size / 64
    for x, stored, centres in [
        (queries * size, (codes, scales * size), centroids * size),
        (queries, (codes, scales), centroids * size),
        (queries + far, (codes, scales), centroids + far),
        (queries, cancelling, centroids - size),
        (queries * size, cancelling, centroids - size),
        (queries - queries.mean(1, keepdim=True), cancelling, centroids - size),
    ]:
        assert_pool_exact(widening(x, (*stored, bits), centres, metric, nprobe=30))


@all_metrics
def test_pooled_lists_that_tie_or_are_not_finite(metric):
    codes, scales, bits = scalar_rows(6, 8)
    queries, centroids = torch.randn(40, 6), torch.randn(5, 6).repeat(12, 1)
    for value in (0, math.inf, math.nan):
        for x in (scales, queries, centroids):
            spoil(x, value, 2)
        assert_pool_exact(widening(queries, (codes, scales, bits), centroids, metric))


def test_a_pool_that_rules_out_too_little_is_left(one_thread):
    """Stray rows stretch the grid of every tile."""
    index = Index("points", 400, 30, rows=40_000, nprobe=30)
    index.points[::20] *= 2**14
    counts = index.check_search(Filter([index.share(0.25, shared=True)]), "cpu")
    assert counts["left_pool"] == 30
    assert not counts["pooled"]
