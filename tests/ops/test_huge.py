"""Tensors past 2**31 elements, with the answer at their far end. Each needs up to 20 GiB."""

import pytest
import torch

from ops.checks import assert_within

pytestmark = pytest.mark.huge
ops = torch.ops.torchpq
PAST = 2**31 + 2**16


def zeros_then_one(width, dtype, device):
    x = torch.zeros(PAST // width, width, dtype=dtype, device=device)
    x[-1, -1] = 1
    return x


def zero_or_one(m, dsub, ksub, device, dtype=torch.float32):
    """A codebook whose codeword 1 ends in a one. All else is zero."""
    codebook = torch.zeros(m, ksub, dsub, dtype=dtype, device=device)
    codebook[:, 1, -1] = 1
    return codebook


def assert_zeros_then(x, last):
    assert x.view(-1)[-1].item() == last
    assert not any(part.any() for part in x.view(-1)[:-1].split(2**28))


@pytest.mark.parametrize("width", [8, 65_536, PAST])
def test_row_ops(width, device):
    x = zeros_then_one(width, torch.float16, device)
    assert_zeros_then(ops.argmax(x), width - 1)
    assert_zeros_then(ops.l2norm(x), 1)
    assert_zeros_then(ops.lsh_encode(x), 1)


def test_encode_and_means(device):
    x, codebook = zeros_then_one(64, torch.float16, device), zero_or_one(2, 32, 2, device)
    assert_zeros_then(ops.pq_encode(x, codebook), 0b10)
    labels = ops._assign(x, codebook)
    assert_zeros_then(labels, 1)
    assert_zeros_then(ops._centroid_means(x, labels, 2)[0], 1)


def test_decode(device):
    codes = torch.zeros(PAST // 64, 1, dtype=torch.uint8, device=device)
    codes[-1] = 0b10
    assert_zeros_then(ops.pq_decode(codes, zero_or_one(2, 32, 2, device, torch.float16)), 1)


def test_pack_and_unpack(device):
    codes = ops.pack_codes(zeros_then_one(8, torch.int64, device), 1)
    assert_zeros_then(codes, 0x80)
    assert_zeros_then(ops.unpack_codes(codes, 8, 1), 1)


def test_adc_table(device):
    queries = torch.zeros(PAST // 256, 1, device=device)
    codebook = torch.zeros(1, 256, 1, device=device)
    queries[-1], codebook[0, -1] = 2, 3
    assert_zeros_then(ops.adc_table(queries, codebook, "ip"), 6)


def test_adc_scan(device):
    table = zero_or_one(1, 1, 256, device).view(1, 1, 256)
    assert_zeros_then(ops.adc_scan(table, zeros_then_one(1, torch.uint8, device)), 1)


# The first has more than 2**31 rows; the second reaches the path for batches.
searches = pytest.mark.parametrize(("queries", "width"), [(1, 1), (32, 64)])


def assert_finds_the_last_row(found, rows):
    scores, found_rows = found
    assert_within((scores, found_rows), ([[0, 1]] * len(scores), [[rows - 1, 0]] * len(scores)))


@searches
def test_knn(queries, width, device):
    points = zeros_then_one(width, torch.float16, device)
    assert_finds_the_last_row(ops.knn(points[-1].expand(queries, -1), points, 2), len(points))


@searches
def test_hamming_topk(queries, width, device):
    codes = zeros_then_one(width, torch.uint8, device)
    assert_finds_the_last_row(ops.hamming_topk(codes[-1].expand(queries, -1), codes, 2), len(codes))


@searches
def test_pq_and_ivfpq_search(queries, width, device):
    codes, codebook = zeros_then_one(width, torch.uint8, device), zero_or_one(width, 1, 256, device)
    rows, x = len(codes), codes[-1].float().expand(queries, -1)
    assert_finds_the_last_row(ops.pq_search(x, codebook, codes, 2), rows)
    starts, ends = torch.tensor([[0, rows - 5000], [5000, rows]], device=device)
    probes, centroids = torch.arange(2, device=device).expand(queries, 2), x.new_zeros(2, width)
    found = ops.ivfpq_search(x, probes, centroids, codebook, codes, starts, ends, 2)
    assert_finds_the_last_row(found, rows)
