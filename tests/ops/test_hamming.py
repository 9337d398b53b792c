"""lsh_encode and hamming_topk against the reference. Distances are integers: all is exact."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pytest
import torch

import reference
from ops.checks import FLOATS, assert_within
from ops.inputs import Case, cases, make_mask, moved, random_bytes, shifted
from ops.scans import assert_forced_scan_ran, counting


@dataclass(frozen=True)
class Hamming(Case):
    q: int
    n: int
    bytes: int
    k: int = 10
    data: str = "random"
    mask: str | None = None
    sorted: bool = True
    shift: bool = False


@lru_cache(maxsize=1)
def problem(case, device):
    queries, codes = random_bytes(case.q, case.bytes), random_bytes(case.n, case.bytes)
    match case.data:
        case "equal_rows":
            codes[:] = codes[:1].clone()
        case "duplicates":
            codes[torch.rand(case.n) < 0.1] = queries[0]
        case "opposite":
            queries[:], codes[:] = 0, 255
        case "improving":
            queries[1:] = queries[0]
            codes = codes[reference.hamming_distances(queries[:1], codes)[0].argsort().flip(0)]
    mask = make_mask(case.mask, case.n)
    arguments = moved([queries, codes, case.k, case.sorted, mask], device)
    if case.shift:
        arguments[:2] = map(shifted, arguments[:2])
    return arguments, reference.hamming_topk(*arguments)


def check_hamming(case, device):
    __tracebackhide__ = True
    arguments, wanted = problem(case, device)
    with counting() as counts:
        distances, rows = torch.ops.torchpq.hamming_topk(*arguments)
    assert (distances.dtype, rows.dtype) == (torch.int32, torch.int64)
    assert_within((distances, rows), wanted, what="queries")
    if case.bytes <= 800:
        assert_forced_scan_ran(counts, case, case.data == "random" and case.bytes >= 4)
    return counts


def variants(q):
    widths = (1, 2, 3, 4, 7, 8, 9, 16, 24, 32, 33, 48, 64, 96, 128, 192, 257)
    return [
        *(Hamming(q, 2001, width) for width in widths),
        Hamming(q, 1030, 1100),
        Hamming(q, 40, 8200, data="opposite"),
        *(Hamming(q, 5003, 16, k) for k in (0, 1, 100, 1024, 2049, 5010)),
        Hamming(q, 17_000, 8, 10_000),
        *(Hamming(q, n, 32) for n in (0, 1, 9, 257, 1024)),
        *(Hamming(q, 5003, 32, mask=mask) for mask in ("none", "few", "half", "tail")),
        *(Hamming(q, 5003, 32, k, sorted=False) for k in (1, 100, 2049, 5010)),
        Hamming(q, 5003, 5, 30, mask="few", sorted=False),
        *(
            Hamming(q, 9001, 32, 100, data)
            for data in ("equal_rows", "duplicates", "opposite", "improving")
        ),
        *(Hamming(q, 2001, width, shift=True) for width in (7, 32, 64)),
    ]


@cases([*variants(3), *variants(70), *(Hamming(q, 3000, 32) for q in (1, 8, 16, 17, 129, 600))])
def test_hamming_topk(case, backend):
    check_hamming(case, backend)


@cases([Hamming(1, 100_000, 8, 100), Hamming(64, 32_000, 16, 1024, sorted=False)])
def test_hamming_topk_many_rows(case, backend):
    check_hamming(case, backend)


@pytest.mark.cuda
@cases(
    [
        Hamming(1500, 200_000, 32, 100),
        Hamming(1, 200_000, 32, 100),
        Hamming(300, 100_000, 128, 100),
        Hamming(64, 32_000, 64, 1024),
        Hamming(300, 100_000, 1, 100),
        Hamming(300, 100_000, 48, 10_000),
        Hamming(300, 100_000, 32, mask="few"),
        Hamming(300, 100_000, 32, 100, mask="half", sorted=False),
        *(Hamming(300, 100_000, 32, 100, data) for data in ("equal_rows", "duplicates")),
    ]
)
def test_hamming_topk_large(case):
    check_hamming(case, "cuda")


@pytest.mark.cuda
@cases(
    [
        replace(case, sorted=False)
        for case in (
            *(Hamming(q, 50_003, 32, 1000) for q in (1, 9, 33, 200)),
            *(Hamming(3, 20_000, width, 100) for width in (1, 7, 24, 256, 1024)),
            *(Hamming(3, 20_000, 8, k) for k in (1, 19_999, 20_000, 20_001)),
            *(Hamming(3, 20_000, 8, 100, mask=mask) for mask in ("none", "few", "half", "tail")),
            *(
                Hamming(3, 20_000, 256, 9000, data)
                for data in ("equal_rows", "duplicates", "opposite", "improving")
            ),
            Hamming(1, 300_000, 16, 100, shift=True),
        )
    ]
)
def test_unsorted_results_are_selected_by_counting(case):
    assert check_hamming(case, "cuda")["by_counting"]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 7, 8, 9, 31, 32, 64, 100, 768, 8201])
def test_lsh_encode_equals_packbits(width, dtype, backend):
    x = torch.randn(131, width).to(dtype)
    special = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, torch.finfo(dtype).tiny / 4]
    for value in special:
        x[torch.rand(x.shape) < 0.03] = value
    wanted = np.packbits((x > 0).numpy(), axis=-1)
    assert_within(torch.ops.torchpq.lsh_encode(x.to(backend)), wanted)
    assert_within(torch.ops.torchpq.lsh_encode(shifted(x.to(backend))), wanted)
