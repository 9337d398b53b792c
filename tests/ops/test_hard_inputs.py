"""Small inputs that break libraries of this kind, with answers worked out by hand."""

import math

import pytest
import torch

from leaks import with_peak
from ops.checks import assert_within
from ops.inputs import shifted

ops = torch.ops.torchpq
INF, NAN = math.inf, math.nan


class Corners:
    """Rows [0, 0], [0, 10], [10, 0] and [10, 10]. In three lists, [100, 100] is row 4."""

    def __init__(self, device):
        self.device = device
        self.codebook = torch.tensor([[[0.0], [10.0]]] * 2, device=device)
        self.codes = torch.tensor([[0], [2], [1], [3], [0]], dtype=torch.uint8, device=device)
        self.query = torch.tensor([1.0, 2.0], device=device)

    def search(self, k, metric="l2", mask=None):
        return ops.pq_search(self.query, self.codebook, self.codes[:4], k, metric, mask)

    def search_lists(self, queries, probes, k, metric="l2"):
        centroids = torch.tensor([[0.0, 0], [100, 100], [-100, -100]], device=self.device)
        starts, ends = torch.tensor([[0, 4, 5], [4, 5, 5]], device=self.device)
        probes = torch.tensor(probes, device=self.device).expand(*queries.shape[:-1], -1)
        lists = centroids, self.codebook, self.codes, starts, ends
        return ops.ivfpq_search(queries, probes, *lists, k, metric)


@pytest.fixture
def corners(backend):
    return Corners(backend)


def column(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)[:, None]


@pytest.mark.parametrize("repeats", [1, 20, 1024])
def test_no_cancellation(repeats, backend):
    points = column([100_000, 100_001, 100_003], backend)
    found = ops.knn(column([100_001] * repeats, backend), points, 3)
    assert_within(found, ([[0, 1, 4]] * repeats, [[1, 0, 2]] * repeats))


def test_half_precision_is_summed_in_float32(backend):
    codebook, x = column([0, 10], backend, torch.half)[None], column([400], backend, torch.half)
    codes = ops.pq_encode(x, codebook)
    assert codes.tolist() == [[1]]
    assert_within(ops.pq_search(x, codebook, codes, 1), ([[152_100]], [[0]]))


@pytest.mark.parametrize(
    ("codewords", "x", "index"),
    [
        pytest.param([0, 1], 258, 1, id="no finite start value"),
        pytest.param([0, 1], 70_000, 1, id="nor a larger one"),
        pytest.param([0, 2], 1, 0, id="tie"),
        pytest.param(range(512), 300, 300, id="above 8 bits"),
        pytest.param([0, 1], NAN, 0, id="NaN vector"),
        pytest.param([NAN, 1], 0, 1, id="NaN codeword"),
        pytest.param([NAN, INF], 0, 1, id="infinity beats NaN"),
    ],
)
@pytest.mark.parametrize("repeats", [1, 20_000])
def test_encode(repeats, codewords, x, index, backend):
    codes = ops.pq_encode(column([x], backend).repeat(repeats, 1), column(codewords, backend)[None])
    assert ops.unpack_codes(codes, 1, len(codewords).bit_length() - 1).unique().tolist() == [index]


def test_k_above_the_row_count(corners):
    assert_within(corners.search(6), ([5, 65, 85, 145, INF, INF], [0, 1, 2, 3, -1, -1]))
    assert_within(corners.search(5, "ip"), ([30, 20, 10, 0, -INF], [3, 1, 2, 0, -1]))


def test_large_k_all_ties(corners):
    found = ops.pq_search(corners.query, corners.codebook, corners.codes[:1].repeat(3000, 1), 2049)
    assert_within(found, ([5] * 2049, torch.arange(2049)))


def test_empty_list(corners):
    assert_within(corners.search_lists(corners.query, [2], 1), ([INF], [-1]))


def test_no_lists(corners):
    none = torch.zeros(0, dtype=torch.int64, device=corners.device)
    lists = corners.query.expand(0, 2), corners.codebook, corners.codes, none, none
    found = ops.ivfpq_search(corners.query, none.new_full((2,), -1), *lists, 1)
    assert_within(found, ([INF], [-1]))


def test_direction_of_inner_product(corners):
    found = corners.search_lists(corners.query, [0, 1, 2], 5, "ip")
    assert_within(found, ([300, 30, 20, 10, 0], [4, 3, 1, 2, 0]))


def test_a_filter_does_not_leak_into_spare_slots(corners):
    mask = torch.arange(4, device=corners.device) == 2
    assert_within(corners.search(3, mask=mask), ([85, INF, INF], [2, -1, -1]))


def test_more_queries_than_a_grid_dimension(corners):
    scores, rows = corners.search_lists(corners.query.expand(65_536, 2), [0, 1, 2], 1)
    assert (scores.unique().tolist(), rows.unique().tolist()) == ([5], [0])


@pytest.mark.parametrize("queries", [1, 64])
def test_one_huge_list(queries, corners):
    lists = torch.arange(1024, device=corners.device)
    starts, ends = (lists > 500) * 20_000, (lists >= 500) * 20_000
    centroids, codes = corners.query.new_zeros(1024, 2), corners.codes[:1].repeat(20_000, 1)
    asked = corners.query.expand(queries, 2), lists.expand(queries, -1)
    stored = centroids, corners.codebook, codes, starts, ends
    (_, rows), peak = with_peak(lambda: ops.ivfpq_search(*asked, *stored, 100), corners.device)
    assert peak <= 2**30  # 64 queries by all probes by the longest list would take 5 GB
    assert_within(rows, lists[:100].expand(queries, -1))


@pytest.mark.parametrize(
    ("logits", "index"),
    [([-INF, 1], 1), ([-INF, -INF], 0), ([1, INF, 0, INF], 1), ([1, NAN, 2], 1), ([0.0, 5, 5], 1)],
    ids=str,
)
def test_masked_logits(logits, index, backend):
    assert ops.argmax(torch.tensor(logits, device=backend)).item() == index


@pytest.mark.parametrize(
    ("x", "dtype", "norm"),
    [
        ([300, 400], torch.float16, 500),
        ([3e19, 4e19], torch.float32, 5e19),
        ([3e-30, 4e-30], torch.float32, 5e-30),
        ([], torch.float32, 0),
    ],
    ids=str,
)
def test_range_of_a_norm(x, dtype, norm, backend):
    got = ops.l2norm(torch.tensor(x, dtype=dtype, device=backend)).item()
    assert got == pytest.approx(norm, rel=1e-6, abs=0)


def test_the_largest_hamming_distance(backend):
    zeros = torch.zeros(1, 8, dtype=torch.uint8, device=backend)
    assert_within(ops.hamming_topk(zeros, ~zeros, 2), ([[64, 2**31 - 1]], [[0, -1]]))


def test_hamming_ties(backend):
    codes = column([1, 2, 4, 0], backend, torch.uint8)
    assert_within(ops.hamming_topk(codes[3], codes, 4), ([0, 1, 1, 1], [3, 0, 1, 2]))


@pytest.mark.parametrize("width", [1, 7, 9])
def test_tail_bytes_at_an_odd_address(width, backend):
    query, code = torch.zeros(2, 1, width, dtype=torch.uint8, device=backend)
    code[0, -1] = 255
    assert ops.hamming_topk(shifted(query), shifted(code), 1)[0].item() == 8


def test_every_float16_is_read_right_when_denormals_are_flushed(backend, set_threads):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None].to(backend)
    wanted, one = every.double()[:, 0], torch.ones(1, 1, 1, device=backend)
    set_threads(1)  # the mode is the calling thread's
    assert torch.set_flush_denormal(True)
    try:
        norms, signs = ops.l2norm(every), ops.lsh_encode(every)
        scores, rows = ops.knn(one[0], every, len(every), "ip")
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(norms.double(), wanted.abs(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(signs[:, 0] > 0, wanted > 0)
    assert torch.equal(scores[rows >= 0].double(), wanted[rows[rows >= 0]])
