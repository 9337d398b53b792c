"""Each path of the CPU kernels, and inputs built to defeat their bounds.

All paths share one exact score, so they are held to each other bit for bit. The oracle of a search
is the exact method with k equal to the number of rows, in which nothing is ruled out.
"""

from functools import partial

import pytest
import torch

import reference
import torchpq
from ops.checks import assert_within
from ops.cpu_methods import assert_nothing_missed, by_method
from ops.inputs import both_metrics, make_lists, make_mask, make_probes, random_bytes
from ops.scans import counting

pytestmark = pytest.mark.usefixtures("cpu_backend")

# How far one stray value stretches a grid: from no effect to a few levels for all other values.
stretches = pytest.mark.parametrize("stretch", [1, 30, 1000, 30_000])
few_or_many = pytest.mark.parametrize(("count", "method"), [(2, "lookup"), (120, "product")])


# In one or two dimensions a rounding error often points straight at the query: the worst case.
@both_metrics
@stretches
@pytest.mark.parametrize("query_scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("dim", [1, 2, 5])
def test_product_bound_on_points(dim, query_scale, stretch, metric):
    points, queries = torch.randn(3000, dim), torch.randn(120, dim) * query_scale
    points[::500] *= stretch
    search = partial(torchpq.knn, queries, points, metric=metric)
    assert_nothing_missed("product", search, 20, len(points), stretch == 1)


@both_metrics
@stretches
@few_or_many
@pytest.mark.parametrize(
    ("m", "bits", "dsub"),
    [(2, 8, 1), (1, 10, 2), (5, 4, 1), (3, 6, 2), (1, 9, 3), (1, 8, 4), (7, 2, 1)],
)
def test_bounds_on_codes(m, bits, dsub, count, method, stretch, metric):
    codebook, queries = torch.randn(m, 2**bits, dsub), torch.randn(count, m * dsub)
    stretched = 2**bits // 4  # too many to be left off the grid as strays
    codebook[:, :stretched] *= stretch
    codes = torchpq.pack_codes(torch.randint(stretched, 2**bits, (4000, m)), bits)
    search = partial(torchpq.pq_search, queries, codebook, codes, metric=metric)
    assert_nothing_missed(method, search, 20, 4000, stretch == 1)


@both_metrics
@pytest.mark.parametrize("stray", [-9999, 1e18, float("inf")])
@pytest.mark.parametrize("mask", [None, "half"])
@pytest.mark.parametrize("k", [10, 100])
@pytest.mark.parametrize(("m", "bits", "dsub"), [(8, 8, 4), (9, 4, 2), (5, 7, 3)])
def test_stray_codewords_stay_off_the_grid(m, bits, dsub, k, mask, stray, metric):
    codebook, queries = torch.randn(m, 2**bits, dsub), torch.randn(120, m * dsub)
    codebook[[0, -1], -1, 0] = stray
    indices = torch.randint(2**bits - 1, (4000, m))
    indices[::200, 0] = indices[7::200, -1] = 2**bits - 1
    queries[0, 0] = -9999  # finds them
    codes, mask = torchpq.pack_codes(indices, bits), make_mask(mask, 4000)
    search = partial(torchpq.pq_search, queries, codebook, codes, metric=metric, mask=mask)
    counts = assert_nothing_missed("product", search, k, 4000, must_prune=stray < float("inf"))
    assert counts["strays"] > 0


@both_metrics
@pytest.mark.parametrize("dim", [2, 3, 8])
def test_rounding_the_query_is_bounded(dim, metric):
    """The rows lie on the grid, so the whole error is the query's."""
    points = torch.randint(-127, 128, (3000, dim)).float()
    points[::100], points[1::100] = 127, -127
    queries = torch.randn(300, dim) * torch.logspace(1, 4, 300)[:, None]
    search = partial(torchpq.knn, queries, points, metric=metric)
    assert_nothing_missed("product", search, 20, len(points), must_prune=True)


@both_metrics
@few_or_many
def test_rounding_of_the_score_itself_is_bounded(count, method, metric):
    """So far from the origin, float32 ties and swaps rows that real arithmetic tells apart."""
    codebook = torch.randn(8, 256, 2) + (3e6 if metric == "ip" else 0)
    queries = torch.randn(count, 16) * 3e6
    codes = random_bytes(4000, 8)
    search = partial(torchpq.pq_search, queries, codebook, codes, metric=metric)
    assert_nothing_missed(method, search, 20, 4000)


@both_metrics
@few_or_many
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-22, 1e18, 1e19, 1e37])
def test_scores_that_vanish_or_overflow(scale, count, method, metric):
    codebook, queries = torch.randn(8, 16, 2) * scale, torch.randn(count, 16) * scale
    codes = random_bytes(3000, 4)
    search = partial(torchpq.pq_search, queries, codebook, codes, metric=metric)
    assert_nothing_missed(method, search, 20, 3000)


@both_metrics
@pytest.mark.parametrize("bits", range(1, 13))
def test_neither_method_nor_batch_size_changes_a_bit(bits, metric):
    codebook, queries = torch.randn(37, 2**bits, 3), torch.randn(150, 111)
    codes = random_bytes(6000, -(-37 * bits // 8))
    search = partial(torchpq.pq_search, k=5, metric=metric)
    (scores, rows), _ = by_method("product", search, queries, codebook, codes)
    alone, _ = by_method("lookup", search, queries[7], codebook, codes)
    assert_within(alone, (scores[7], rows[7]))
    few_rows, _ = by_method("exact", search, queries[7], codebook, codes[rows[7]])
    assert_within(few_rows[0], scores[7])
    assert_within(search(queries, codebook, codes), (scores, rows))


@both_metrics
@pytest.mark.parametrize("mask", [None, "half"])
@pytest.mark.parametrize("count", [2, 5, 11])
@pytest.mark.parametrize(("m", "bits", "dsub"), [(20, 4, 16), (9, 7, 32), (33, 8, 16), (400, 8, 1)])
def test_queries_that_share_a_tile(m, bits, dsub, count, mask, metric, request):
    """Some codebooks are too large for a copy a thread, and one's tables too large for a team."""
    codebook, queries = torch.randn(m, 2**bits, dsub), torch.randn(count, m * dsub)
    queries[0] = torch.nan
    stored = codebook, random_bytes(9001, -(-m * bits // 8)), 5, metric, make_mask(mask, 9001)
    alone = zip(*(torchpq.pq_search(query, *stored) for query in queries), strict=True)
    wanted = tuple(map(torch.stack, alone))
    assert_within(by_method("lookup", torchpq.pq_search, queries, *stored)[0], wanted)
    request.getfixturevalue("one_thread")  # or each query may get a thread of its own
    found, counts = by_method("lookup", torchpq.pq_search, queries, *stored)
    assert_within(found, wanted)
    assert (counts["teams"] > 0) == (m < 400)


def test_byte_sums_beyond_16_bits():
    codebook = torch.tensor([[0.0], [1.0]]).repeat(600, 8, 1)
    codes = random_bytes(3000, 300) | 0x11 * (torch.rand(3000, 300) < 0.7).byte()
    queries = torch.rand(1, 600) / 100
    search = partial(torchpq.pq_search, queries, codebook, codes)
    assert_nothing_missed("lookup", search, 10, 3000, must_prune=True)


@both_metrics
def test_product_widens_in_mid_search(metric, one_thread):
    """Each thread decides for itself. Only AVX-512 has a narrower product to start with."""
    scales = torch.ones(32)
    scales[3] = 200  # much more, and those rows would be parted from the rest
    points, queries = torch.randn(5000, 32), torch.randn(400, 32)
    points[::200] *= scales
    search = partial(torchpq.knn, queries, points, metric=metric)
    counts = assert_nothing_missed("product", search, 30, len(points))
    assert counts["widened"] == (torchpq.build_info()["instruction_set"] == "avx512")


def test_rows_in_a_corner_of_the_codebook_are_widened_and_not_parted(one_thread):
    codebook, codes = torch.randn(8, 256, 4), random_bytes(20_000, 8) | 128
    codebook[:, :64] *= 30  # too many to be strays
    search = partial(torchpq.pq_search, torch.randn(100, 32), codebook, codes)
    counts = assert_nothing_missed("product", search, 10, 2000)
    assert counts["parts"] == 0
    assert counts["widened"] == (torchpq.build_info()["instruction_set"] == "avx512")


@both_metrics
@pytest.mark.parametrize("mask", [None, "half"])
@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("kind", ["points", "codes", "sorted codes"])
def test_far_groups_get_a_grid_each(kind, groups, mask, metric, one_thread):
    rows, m, dsub = 40_000, 7, 3
    group = torch.randint(groups, (rows, 1))
    group = group.sort(0).values if kind == "sorted codes" else group
    codebook = torch.randn(m, 256, dsub) + 30_000 * (torch.arange(256) % groups)[:, None]
    codes = (torch.randint(256 // groups, (rows, m)) * groups + group).byte()
    codes[-1000:] = random_bytes(1000, m)  # no groups, so the parting also ends
    points = torchpq.pq_decode(codes, codebook)
    queries = points[:-1000][::260] + torch.randn(150, m * dsub)
    if metric == "ip":  # or float32 itself could not tell the rows of a group apart
        queries = torch.randn(150, m * dsub)
    points[7::1000, 0] = torch.nan
    op, *stored = (
        (torchpq.knn, points) if kind == "points" else (torchpq.pq_search, codebook, codes)
    )
    search = partial(op, queries, *stored, metric=metric, mask=make_mask(mask, rows))
    counts = assert_nothing_missed("product", search, 10, 2000)
    assert counts["parts"] > groups
    own_group = len(queries) * rows / groups / (2 if mask else 1)  # which one grid would all score
    assert counts["rescored"] < 0.6 * own_group


@both_metrics
@pytest.mark.parametrize("dim", [20, 128])
def test_a_single_tile_is_parted_between_its_queries(dim, metric, one_thread):
    """As for the centroids of a fit on a missing-value marker."""
    points, queries = torch.randn(1000, dim), torch.randn(601, dim)
    points[77, 3] = -1e6
    search = partial(torchpq.knn, queries, points, metric=metric)
    counts = assert_nothing_missed("product", search, 8, len(points))
    assert counts["parts"] == 2
    assert counts["rescored"] < 0.2 * len(queries) * len(points)


def test_odd_rows_do_not_hinder_the_parting(one_thread):
    """The first tiles have NaNs in their widest channel, and the others a row or two of a group."""
    points, is_far = torch.randn(40_000, 8), torch.ones(40_000, 1)
    is_far[:4000:2] = is_far[::700] = 0
    points[:, :2] += is_far * torch.tensor([1e5, 9e4])
    queries = points[:150] + torch.randn(150, 8)
    points[200:4000:300, 0] = torch.nan
    counts = assert_nothing_missed("product", partial(torchpq.knn, queries, points), 10, 2000)
    assert counts["parts"] >= 2 * 35  # of 40 tiles


@pytest.mark.parametrize("mask", [None, "half"])
@pytest.mark.parametrize("k", [1, 10, 100, 1500])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("op", ["knn", "pq_search", "hamming_topk"])
def test_spare_copies_are_left_out(op, count, k, mask, one_thread):
    """Runs of two rows that differ in their last byte alone, with a few others between."""
    codes, mask = random_bytes(9000, 8), make_mask(mask, 9000)
    others = codes[50::97].clone()
    codes[:] = codes[0].clone()
    codes[4500:, -1] ^= 1
    codes[50::97] = others
    queries = codes[torch.arange(count) * 4511 % 9000]
    if op == "knn":
        queries, codes = queries.float(), codes.float()
    stored = (codes,)
    if op == "pq_search":
        stored = torch.randint(9, (8, 256, 2)).float(), codes
        queries = torchpq.pq_decode(queries, stored[0])
    with counting() as counts:
        found = getattr(torchpq, op)(queries, *stored, k, mask=mask)
    assert_within(found, getattr(reference, op)(queries, *stored, k, mask=mask))
    assert counts["spare_copies"] > (2000 if k <= 100 else 0)


def test_equal_codes_under_other_scales_are_no_copies():
    index = torchpq.nn.SQIndex(16, metric="ip")
    index.add(torch.ones(3000, 16) * torch.arange(1.0, 3001)[:, None])
    assert index(torch.ones(16), 3)[1].tolist() == [2999, 2998, 2997]


def test_every_copy_counts_for_a_range_or_a_query_s_own_filter():
    index, query = torchpq.nn.FlatIndex(4, fields={"shop": torch.int64}), torch.ones(2, 4)
    index.add(torch.ones(3000, 4), fields={"shop": torch.arange(3000) // 100})
    assert index.range_search(query, 1.0)[0].tolist() == [0, 3000, 6000]
    assert index(query, 2, exclude=torch.tensor([[0, 1], [1, 2]]))[1].tolist() == [[2, 3], [0, 3]]
    found = index(query, 2, where={"shop >=": torch.tensor([1, 2])})[1]
    assert found.tolist() == [[100, 101], [200, 201]]


@pytest.mark.parametrize("count", [2, 120])
@pytest.mark.parametrize("mask", [None, "half", "few"])
@pytest.mark.parametrize("period", [1, 16])
def test_a_sample_that_misleads(period, mask, count):
    """For a large k every 16th row is sampled. Here those may be nearer than all the others."""
    codes, queries = random_bytes(9000, 32), random_bytes(count, 32) & 0x0F
    codes[::period] &= 0x0F
    queries[1::2] = ~queries[1::2]
    misleads, mask = period == 16 and mask != "few", make_mask(mask, len(codes))
    for op, x, rows in (("hamming_topk", queries, codes), ("knn", queries.float(), codes.float())):
        with counting() as counts:
            found = getattr(torchpq, op)(x, rows, 1000, mask=mask)
        assert_within(found, getattr(reference, op)(x, rows, 1000, mask=mask))
        assert counts["sampled"] == count
        assert counts["fell_back"] >= count // 2 if misleads else counts["fell_back"] <= count // 20


@both_metrics
def test_early_probes_repeated_later(metric):
    """For a large k the first probes are scanned in a round of their own."""
    operands = (
        torch.randn(100, 16),
        make_probes("untidy", 100, 24, 12),
        torch.randn(12, 16),
        torch.randn(4, 256, 4),
        random_bytes(5000, 4),
        *make_lists("ragged", 12, 5000),
    )
    with counting() as counts:
        scores, rows = torchpq.ivfpq_search(*operands, 100, metric)
    assert counts["early_probes"] > 0
    assert_within((scores[:, :20], rows[:, :20]), torchpq.ivfpq_search(*operands, 20, metric))


@pytest.mark.parametrize("mask", [None, "half"])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("width", [3, 4, 8, 12, 16, 32, 33, 64, 65, 128, 200])
def test_hamming_scanners(width, count, mask):
    codes, queries, mask = (
        random_bytes(2100, width),
        random_bytes(count, width),
        make_mask(mask, 2100),
    )
    wanted = reference.hamming_topk(queries, codes, 40, mask=mask)
    vector = {"portable": 16, "avx2": 32, "avx512": 64}[torchpq.build_info()["instruction_set"]]
    methods = ["bits_in_lanes"] + ["wide_bits"] * (width >= vector)
    methods += ["narrow_bits"] * (4 <= width < vector and vector % width == 0)
    for method in methods:
        found, _ = by_method(method, torchpq.hamming_topk, queries, codes, 40, True, mask)
        assert_within(found, wanted)


@stretches
@pytest.mark.parametrize(("bits", "dsub"), [(8, 2), (8, 3), (6, 4), (5, 8), (4, 40), (8, 80)])
def test_encoding_near_the_middle_of_two_codewords(bits, dsub, stretch):
    """A batch takes the int16 shortcut or the product; five rows at a time take neither."""
    codebook = torch.randn(1, 2**bits, dsub)
    codebook[0, 0] *= stretch
    ours = codebook[0, torch.randint(2**bits, (1500,))]
    theirs = codebook[0, reference.knn(ours, codebook[0], 2)[1][:, 1]]
    x = ours.lerp(theirs, 0.5 + torch.randn(1500, 1) * torch.logspace(-7, 0, 1500)[:, None])
    x = x[torch.randperm(len(x))]
    x[::50] *= 100
    with counting("exact") as counts:
        wanted = torch.cat([torchpq.pq_encode(part, codebook) for part in x.split(5)])
    assert not counts.keys() & {"shortcut", "product"}
    with counting("product") as counts:
        assert_within(torchpq.pq_encode(x, codebook), wanted)
    assert counts["product" if dsub == 80 else "shortcut"]


@pytest.mark.parametrize(
    ("m", "words", "dsub"),
    [(3, 256, 1), (3, 16, 2), (5, 256, 4), (2, 64, 8), (2, 32, 16), (1, 1023, 40), (2, 6, 300)],
)
def test_one_row_is_encoded_as_in_a_batch(m, words, dsub):
    """With rows near the middle of two codewords, ties, and values that are not finite."""
    codebook = torch.randn(m, words, dsub)
    codebook[:, -1], codebook[0, 2] = codebook[:, 1], torch.nan
    ours = codebook[:, torch.randint(3, words, (300,))]
    nearest = [reference.knn(x, book, 2)[1][:, 1] for x, book in zip(ours, codebook, strict=True)]
    theirs = torch.stack([book[it] for book, it in zip(codebook, nearest, strict=True)])
    x = ours.lerp(theirs, 0.5 + 1e-7 * torch.randn(m, 300, 1)).transpose(0, 1).flatten(1)
    x[0], x[1], x[2], x[3] = torch.nan, torch.inf, 1e30, codebook[:, 1].flatten()
    with counting("exact") as counts:
        alone = torch.stack([torch.ops.torchpq._assign(row, codebook) for row in x])
    assert counts["one_by_one"] == len(x)
    assert_within(alone, torch.ops.torchpq._assign(x, codebook))
