"""Encoding, decoding, packing and lookup tables against the reference."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import reference
from ops.checks import FLOATS, assert_nearest, assert_within, rounding_slack
from ops.inputs import (
    KINDS,
    Case,
    both_metrics,
    cases,
    integers,
    moved,
    quantized_data,
    random_bytes,
    shifted,
)
from ops.scans import counting

ops = torch.ops.torchpq


@dataclass(frozen=True)
class Codec(Case):
    n: int
    m: int
    dsub: int
    bits: int = 8
    data: str = "integers"
    dtype: torch.dtype = torch.float32
    shift: bool = False

    def tensors(self, device):
        """Vectors, a codebook and random codes."""
        x, codebook, codes = quantized_data(self.data, self.n, self.n, self.m, self.bits, self.dsub)
        tensors = moved([x.to(self.dtype), codebook.to(self.dtype), codes], device)
        return [shifted(x) for x in tensors] if self.shift else tensors


def shapes(n):
    return [
        *(Codec(n, 3, dsub) for dsub in (1, 2, 3, 4, 5, 7, 8, 12, 16, 32, 97)),
        *(Codec(n, 8, dsub, data="normal") for dsub in (1, 2, 4, 8, 16)),
        *(Codec(n, m, 2, data="normal") for m in (1, 32, 96, 208)),
        *(Codec(n, m, 4, bits) for bits in (1, 2, 4, 6, 10) for m in (5, 16)),
        Codec(n // 16 + 1, 3, 2, 16, "normal"),
        Codec(n // 16 + 1, 82, 100, 4),
        *(Codec(n, 4, dsub, data="normal", dtype=d) for d in FLOATS[1:] for dsub in (1, 3, 4, 8)),
        *(Codec(n, 16, 4, dtype=dtype, shift=True) for dtype in FLOATS[:2]),
    ]


def kinds(n):
    distinct = [kind for kind in KINDS if kind != "equal_rows"]
    return [Codec(n, 4, dsub, data=kind) for kind in distinct for dsub in (4, 11)]


def check_encode(case, device):
    __tracebackhide__ = True
    x, codebook, _ = case.tensors(device)
    codes = ops.pq_encode(x, codebook)
    indices = reference.unpack_codes(codes, case.m, case.bits)
    assert_nearest(indices, x, codebook)
    assert_within(codes, reference.pack_codes(indices, case.bits), what="padding bits, rows")


@cases([Codec(1, 8, 4), *shapes(70), *kinds(300), Codec(5000, 4, 4, data="normal")])
def test_pq_encode(case, backend):
    check_encode(case, backend)


@pytest.mark.cuda
@cases([*shapes(9001), *kinds(20_001), Codec(200_000, 32, 4, data="normal"), Codec(9001, 96, 8)])
def test_pq_encode_large(case):
    check_encode(case, "cuda")


def check_assign(case, ksub, device):
    __tracebackhide__ = True
    x, codebook, _ = replace(case, bits=ksub.bit_length()).tensors(device)
    with counting() as counts:
        labels = ops._assign(x, codebook[:, :ksub])
    assert labels.dtype == torch.int32
    assert_nearest(labels, x, codebook[:, :ksub])
    return counts


@pytest.mark.parametrize("ksub", [1, 3, 100, 1025])
@cases([Codec(200, 1, 48, data="normal"), Codec(200, 3, 5), Codec(200, 1, 32, data="near_ties")])
def test_assign(case, ksub, backend):
    check_assign(case, ksub, backend)


def test_assign_past_16_bits(backend):
    codebook = torch.arange(70_000.0, device=backend).view(1, -1, 1)
    assert_within(ops._assign(codebook[0, [69_999, 3]], codebook), [[69_999], [3]])


@pytest.mark.cuda
@pytest.mark.parametrize("ksub", [7, 1000])
@cases(
    [
        *(
            Codec(20_001, 1, 128, data=kind)
            for kind in ("normal", "far", "near_ties", "nan", "inf")
        ),
        Codec(9001, 1, 768, data="normal", dtype=torch.float16),
        Codec(20_001, 3, 33),
        Codec(20_001, 8, 4, data="normal"),
    ]
)
def test_assign_large(case, ksub):
    check_assign(case, ksub, "cuda")


@pytest.mark.cuda
@cases(
    [
        *(Codec(3001, 1, dsub, data="normal") for dsub in (29, 64, 75, 96, 150, 192, 200, 256)),
        *(Codec(3001, 2, 100, data=kind) for kind in KINDS),
        *(Codec(rows, 1, 128, data="normal") for rows in (257, 12_000, 24_000, 33_000)),
        Codec(3001, 1, 128, data="normal", dtype=torch.bfloat16),
        Codec(3001, 1, 128, data="normal", shift=True),
    ]
)
def test_streamed_codewords(case):
    assert check_assign(case, 2001, "cuda")["streamed"]


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [80, 128, 256])
def test_streaming_settles_near_ties_as_a_search_does(dim):
    """Each codeword has twins that float16 cannot tell from it, in every lane and product."""
    codebook = torch.randn(40, dim)[torch.randint(40, (1500,))]
    codebook += torch.randn(1500, dim) * 10 ** torch.empty(1500, 1).uniform_(-7, -1)
    x, codebook = torch.randn(20_000, dim).cuda(), codebook.cuda()
    with counting() as counts:
        labels = ops._assign(x, codebook[None])
    assert counts["streamed"]
    assert_within(labels, ops.knn(x, codebook, 1)[1])


@cases([Codec(1, 8, 4), *shapes(301), Codec(40_000, 8, 4), Codec(30, 4, 4, data="nan")])
def test_pq_decode(case, backend):
    _, codebook, codes = case.tensors(backend)
    decoded = ops.pq_decode(codes, codebook)
    assert decoded.dtype == case.dtype
    assert_within(decoded, reference.pq_decode(codes, codebook))


@pytest.mark.parametrize("bits", range(1, 17))
def test_pack_and_unpack(bits, backend):
    for m in (1, 3, 8, 33):
        indices = torch.randint(2**bits, (301, m), device=backend)
        assert_within(
            ops.pack_codes(indices, bits), reference.pack_codes(indices, bits), 0, f"{m=}"
        )
        codes = random_bytes(301, math.ceil(m * bits / 8)).to(backend)
        wanted = reference.unpack_codes(codes, m, bits)
        assert_within(ops.unpack_codes(shifted(codes), m, bits), wanted, 0, f"{m=}")


@pytest.mark.parametrize(
    ("indices", "bits", "codes"), [([1, 2], 4, [0x21]), ([1023, 1], 10, [0xFF, 0x07, 0x00])]
)
def test_codes_are_faiss_bytes(indices, bits, codes, backend):
    packed = ops.pack_codes(torch.tensor(indices, device=backend), bits)
    assert packed.tolist() == codes
    assert ops.unpack_codes(packed, 2, bits).tolist() == indices


@both_metrics
@cases([*shapes(5), *(Codec(40, 4, 4, data=kind) for kind in ("far", "vast", "nan", "inf"))])
def test_adc_table(case, metric, backend):
    queries, codebook, _ = case.tensors(backend)
    table, wanted = (by.adc_table(queries, codebook, metric) for by in (ops, reference))
    sizes = wanted if metric == "l2" else reference.adc_table(queries.abs(), codebook.abs(), "ip")
    assert table.dtype == torch.float32
    assert_within(table, wanted, rounding_slack(sizes, case.dsub, case.data == "integers"))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    ("q", "n", "m", "bits"),
    [
        (1, 1, 1, 8), (1, 20_001, 16, 8), (3, 1001, 32, 8), (70, 513, 5, 8), (2, 700, 208, 8),
        *((3, 1001, 7, bits) for bits in (1, 2, 4, 6, 10, 16)), (9, 1001, 64, 4),
    ],
)  # fmt: skip
def test_adc_scan(q, n, m, bits, dtype, backend):
    """The sums are exact in float32, and far from it in float16."""
    table = integers(q, m, 2**bits, reach=2000).to(backend, dtype)
    codes = random_bytes(n, math.ceil(m * bits / 8)).to(backend)
    scores = ops.adc_scan(table, codes)
    assert scores.dtype == torch.float32
    assert_within(scores, reference.adc_scan(table, codes))


@pytest.mark.parametrize(
    ("of_table", "of_codes"),
    [
        ((2, 3), (2, 3)), ((2, 3, 4), (2, 3, 1)), ((3,), ()), ((), (3,)), ((2, 1), (3,)),
        ((0,), (1,)), ((66_000,), (1,)),
    ],
    ids=str,
)  # fmt: skip
def test_adc_scan_broadcasts(of_table, of_codes, backend):
    table = integers(*of_table, 2, 4, 4, reach=100).to(backend)
    codes = random_bytes(*of_codes, 9, 1).to(backend)
    assert_within(ops.adc_scan(table, codes), reference.adc_scan(table, codes))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("k", [1, 37, 3000])
@cases(
    [
        Codec(0, 2, 3),
        Codec(30_001, 1, 1, data="normal"),
        Codec(5001, 8, 4, data="normal", dtype=torch.float16),
        Codec(3001, 1, 130, data="normal", shift=True),
        *(Codec(3001, 3, 5, data=kind) for kind in ("far", "tiny", "vast", "zeros")),
    ]
)
def test_centroid_means(case, k, weighted, backend):
    x = replace(case, bits=1).tensors(backend)[0]
    labels = torch.randint(-1, k + 1, (case.n, case.m), dtype=torch.int32, device=backend)
    weights = None
    if weighted:
        weights = (torch.rand(labels.shape, device=backend) + 0.1) * (labels != 1) * 1e-9
    means, totals = ops._centroid_means(x, labels, k, weights)
    wanted_means, wanted_totals = reference._centroid_means(x, labels, k, weights)
    assert_within(totals, wanted_totals, 1e-6 * wanted_totals, "totals")
    assert_within(means, wanted_means, 1e-6 * x.abs().max().item() if case.n else 0, "means")


@pytest.mark.parametrize(("rows", "lists", "width"), [(1, 1, 1), (1, 600, 128), (301, 37, 131)])
def test_residuals_are_left_by_the_assigned_centroids(rows, lists, width, device):
    x, centroids = torch.randn(rows, width, device=device), torch.randn(lists, width, device=device)
    x[1:2] = torch.nan
    found, residuals = torch.ops.torchpq._residuals(x, centroids)
    assert torch.equal(found, torch.ops.torchpq._assign(x, centroids[None])[:, 0])
    torch.testing.assert_close(residuals, x - centroids[found], rtol=0, atol=0, equal_nan=True)
