"""Data that leaves a bound little to rule out must not send whole batches to the exact scan."""

import pytest
import torch

import torchpq
from ops.checks import assert_within
from ops.inputs import random_bytes
from ops.scans import counting, cuda_scan

pytestmark = pytest.mark.cuda
ops = torch.ops.torchpq
K, LISTS, ROWS = 10, 64, 12_800


def search(kind, queries, stored, centroids=None, metric="l2"):
    """By the scan in force, which must agree with the exact scan. Returns its counts."""
    __tracebackhide__ = True
    op = {"pq": ops._search_pq_codes, "points": ops._search_points}.get(kind)
    ids = torch.arange(ROWS, device="cuda")
    edges = torch.arange(0, ROWS + 1, ROWS // LISTS, device="cuda")
    is_flat = centroids is None or len(centroids) == 1
    lists = (centroids, None, None, 0) if is_flat else (centroids, edges[:-1], edges[1:], 8)
    arguments = queries, *stored, ids, *lists, ROWS, K, metric
    with counting() as counts:
        found = (op or ops._search_scalar_codes)(*arguments)
    with cuda_scan("exact"):
        wanted = (op or ops._search_scalar_codes)(*arguments)
    assert_within(found, wanted, what="queries")
    return counts


def integers(*shape):
    """Their distances are exact, whatever the order of the sums."""
    return torch.randint(-9, 10, shape, device="cuda").float()


def check_far_groups(kind, layout, dim, device, groups=2):
    __tracebackhide__ = True
    homes = 30_000 * torch.arange(groups, device=device)[:, None]

    def around(count):
        return integers(count, dim) + homes[torch.arange(count) * groups // count]

    queries, centroids = around(600)[torch.randperm(600)], None
    if layout != "flat":
        centroids = around(LISTS) if layout == "inverted" else 50 * integers(1, dim)
    if kind == "pq":
        codebook = around(256).view(256, -1, 4).transpose(0, 1)
        own = torch.randint(256 // groups, (ROWS, dim // 4)) + torch.randint(groups, (ROWS, 1)) * (
            256 // groups
        )
        stored = codebook, own.byte().to(device)
    elif kind == "points":
        stored = (around(ROWS),)
    else:
        stored = integers(ROWS, dim).char().view(torch.uint8), torch.ones(ROWS, device=device), 8
    if layout == "centred":
        queries += centroids
    return search(kind, queries, stored, centroids)


@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("dim", [40, 320])
@pytest.mark.parametrize(
    ("scan", "kind", "layout", "shown"),
    [
        ("bounded", "pq", "flat", "zones"),
        ("bounded", "pq", "centred", "zones"),
        ("bounded", "points", "flat", "zones"),
        ("bounded", "points", "inverted", "list_centres"),
        ("integer", "scalar8", "inverted", "zones"),
    ],
)
def test_far_groups_are_settled(scan, kind, layout, shown, dim, groups):
    with cuda_scan(scan):
        counts = check_far_groups(kind, layout, dim, "cuda", groups)
    assert counts[shown] and counts["fell_back"] < 30, counts


def test_ordinary_queries_are_one_zone():
    with cuda_scan("bounded"):
        counts = search("points", integers(600, 40), [integers(ROWS, 40)])
    assert counts["zones"] == counts["fell_back"] == 0, counts


def test_a_query_meets_the_lists_of_another_zone():
    """It lies half way between them, and the rows of one are long enough to reach it."""
    centroids, scales = integers(LISTS, 16), torch.ones(ROWS, device="cuda")
    centroids[LISTS // 2 :] -= 600
    scales[: LISTS // 2 * ROWS // LISTS] = 32
    stored = integers(ROWS, 16).char().view(torch.uint8), scales, 8
    with cuda_scan("integer"):
        assert search("scalar8", integers(200, 16) - 300, stored, centroids)["zones"]


def test_a_stray_codeword_leaves_the_centre_alone():
    codebook = integers(8, 256, 4)
    codebook[2, 7, 1] = -(2**22)
    with cuda_scan("bounded"):
        counts = search("pq", integers(600, 32), (codebook, random_bytes(ROWS, 8).cuda()))
    assert counts["fell_back"] < 30, counts


def check_equal_rows(kind, width, exception, device):
    """One row in the middle may differ, in its last byte or its scale, and is then the best."""
    __tracebackhide__ = True
    codes = torch.ones(ROWS, width, dtype=torch.uint8, device=device)
    scales = torch.ones(ROWS, device=device)
    codes[5000, -1] += int(exception == "byte")
    scales[5000] += int(exception == "scale")
    codebook = torch.arange(256.0, device=device).expand(width, -1)[..., None]
    stored = {"pq": (codebook, codes), "points": (codes.float(),)}.get(kind, (codes, scales, 8))
    return search(kind, integers(70, width) + 20, stored)


@pytest.mark.parametrize("width", [8, 33])
@pytest.mark.parametrize(
    ("scan", "kind", "exception"),
    [
        *(("bounded", kind, it) for kind in ("pq", "points") for it in (None, "byte")),
        *(("integer", "scalar8", it) for it in (None, "byte", "scale")),
    ],
)
def test_a_list_of_equal_rows_ends_after_k(scan, kind, exception, width):
    with cuda_scan(scan):
        counts = check_equal_rows(kind, width, exception, "cuda")
    assert counts["suspects"] == 1
    assert (counts["fell_back"] == 0) == (exception is None), counts


def test_equal_hashes_end_after_k():
    queries, codes = random_bytes(70, 8).cuda(), torch.ones(ROWS, 8, dtype=torch.uint8).cuda()
    with cuda_scan("bounded"), counting() as counts:
        rows = torchpq.hamming_topk(queries, codes, K)[1]
    assert_within(rows, torch.arange(K).expand(70, -1))
    assert counts["suspects"] and not counts["fell_back"], counts
