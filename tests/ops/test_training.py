"""The ops of layers and gradients, at the sizes and values that their samples lack."""

import math

import pytest
import torch

from ops.checks import FLOATS, assert_within
from ops.inputs import every_metric, integers, random_bytes, shifted, strided
from ops.samples import call, call_reference, changed, sample
from ops.scans import counting


def check(op, device, tolerance=0, **arguments):
    """`tolerance` is a share of the largest result."""
    __tracebackhide__ = True
    arguments = changed(arguments, lambda x: x.to(device))
    with counting() as counts:
        found = call(op, arguments)
    for got, wanted in zip(found, call_reference(op, arguments), strict=True):
        largest = wanted.double().nan_to_num(0, 0, 0).abs().max() if wanted.numel() else 0
        assert_within(got, wanted, tolerance * largest * got.is_floating_point())
    return counts


@pytest.mark.parametrize("width", [1, 7, 12, 32, 600])
def test_take_rows(width, device):
    ids, table = torch.randint(50, (3, 41), dtype=torch.int32), random_bytes(50, width)
    for layout in (torch.clone, shifted):
        check("_take_rows", device, ids=ids, table=layout(table.to(device)))


@pytest.mark.parametrize("stray", [-1, 50])
def test_take_rows_refuses_an_id_as_an_embedding_does(stray):
    with pytest.raises(IndexError, match=f"ids must be 0 to 49, got {stray}"):
        torch.ops.torchpq._take_rows(torch.tensor([3, stray]), random_bytes(50, 4))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("dim", "k"), [(0, 2), (5, 1), (64, 6), (1100, 9)])
def test_row_products(dim, k, dtype, backend):
    x, weight, bias = (integers(*shape).to(dtype) for shape in ((3, dim), (40, dim), (40,)))
    rows = torch.randint(40, (3, k))
    for given in (bias, None):
        check("_row_products", backend, x=x, rows=rows, weight=weight, bias=given)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 2, 19])
@pytest.mark.parametrize(("dim", "bits"), [(1, 1), (7, 21), (64, 64), (2100, 9)])
def test_hash_inputs(dim, bits, rows, dtype, backend):
    x, projection = integers(rows, dim).to(dtype), integers(bits, dim)
    check("_hash_inputs", backend, x=x, projection=projection, offset=integers(bits))


def test_a_hash_does_not_depend_on_the_batch(device):
    """Each offset cancels a product, so that rounding decides every bit."""
    x, projection = torch.randn(9, 3000, device=device), torch.randn(512, 3000, device=device)
    hashes = (
        torch.ops.torchpq._hash_inputs(rows, projection, -projection @ x[8]) for rows in (x, x[8:])
    )
    assert torch.equal(*(codes[-1] for codes in hashes))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "k"), [(0, 3), (40, 0), (40, 41), (9001, 7), (9001, 5000)])
def test_shortlist_logits(rows, k, dtype, device):
    x, weight, bias = (integers(*shape).to(dtype) for shape in ((3, 8), (rows, 8), (rows,)))
    hashes = {"hashed": random_bytes(3, 4), "codes": random_bytes(rows, 4)}
    for given in (bias, None):
        check("_shortlist_logits", device, x=x, **hashes, weight=weight, bias=given, k=k)


def test_row_products_outside_the_weight_are_nan(backend):
    x, weight = torch.ones(4, device=backend), torch.ones(3, 4, device=backend)
    rows = torch.tensor([-1, 2, 3], device=backend)
    found = torch.ops.torchpq._row_products(x, rows, weight, None)
    assert_within(found, torch.tensor([math.nan, 4, math.nan]))


def winners(count, k, dim, rows, metric, lists=3):
    return {
        "queries": torch.randn(count, dim),
        "upstream": torch.randn(count, k) * (torch.rand(count, k) < 0.8),
        "rows": rows,
        "centroids": torch.randn(lists, dim) if lists else None,
        "lists": torch.randint(lists, (count, k)) if lists > 1 else None,
        "metric": metric,
    }


@every_metric
@pytest.mark.parametrize(
    ("count", "k", "m", "dsub", "bits", "lists"),
    [
        (3, 5, 2, 1, 1, 0),
        (9, 7, 5, 3, 6, 1),
        (4, 150, 12, 4, 8, 3),
        (3, 70, 17, 8, 8, 3),
        (6, 9, 3, 37, 4, 3),
        (5, 9, 9, 8, 10, 0),
        (0, 5, 4, 2, 8, 3),
        (5, 0, 4, 2, 8, 3),
    ],
)
def test_gradients_of_product_codes(count, k, m, dsub, bits, lists, metric, backend):
    codes = random_bytes(count, k, math.ceil(m * bits / 8))
    arguments = winners(count, k, m * dsub, codes, metric, lists)
    arguments["codebook"] = torch.randn(m, 2**bits, dsub)
    check("_query_gradients", backend, 1e-5, **arguments, scales=None, bits=8)
    check("_codebook_gradients", backend, 1e-5, **arguments)


@every_metric
@pytest.mark.parametrize("kind", [4, 8, *FLOATS], ids=str)
def test_query_gradients_of_other_rows(kind, metric, backend):
    bits = kind if isinstance(kind, int) else 0
    rows = random_bytes(4, 6, math.ceil(37 * bits / 8)) if bits else torch.randn(4, 6, 37).to(kind)
    for lists, scales in ((0, None), (3, torch.rand(4, 6))):
        arguments = winners(4, 6, 37, rows, metric, lists) | {"scales": scales, "bits": bits}
        check("_query_gradients", backend, 1e-5, **arguments, codebook=None)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_many_rows_are_summed_in_shares(dtype, backend):
    arguments = winners(1500, 1, 40, random_bytes(1500, 1, 5), "ip", 0)
    arguments |= {"queries": integers(1500, 40).to(dtype), "upstream": None}
    counts = check("_codebook_gradients", backend, **arguments, codebook=torch.zeros(10, 16, 4))
    assert counts["shares"] > 1


@every_metric
def test_a_winner_worth_nothing_is_passed_over(metric, backend):
    arguments = winners(4, 6, 8, random_bytes(4, 6, 2) // 2, metric)
    arguments = changed(arguments | {"codebook": torch.randn(2, 256, 4)}, lambda x: x.to(backend))
    ops = {"_query_gradients": {"scales": None, "bits": 8}, "_codebook_gradients": {}}
    wanted = [call(op, arguments | rest) for op, rest in ops.items()]
    arguments["rows"][arguments["upstream"] == 0] = 255
    arguments["codebook"][:, 255] = math.nan
    for (op, rest), before in zip(ops.items(), wanted, strict=True):
        assert_within(call(op, arguments | rest), before)


@pytest.mark.parametrize("is_cosine", [False, True])
@pytest.mark.parametrize(
    ("rows", "stages", "groups", "dsub"), [(0, 2, 1, 4), (37, 1, 1, 70), (37, 3, 5, 3)]
)
def test_quantize_stages(rows, stages, groups, dsub, is_cosine, backend):
    x, mask = torch.randn(rows, groups * dsub), torch.arange(rows) % 5 != 0
    x[:3, 0], x[3:4, 1], x[4:5] = math.nan, math.inf, 1e30
    arguments = {"x": x, "codebooks": torch.randn(stages, groups, 11, dsub), "is_cosine": is_cosine}
    check("_quantize_stages", backend, 1e-5, **arguments, mask=mask, kept=stages)
    check("_quantize_stages", backend, 1e-5, **arguments, mask=None, kept=1)


@pytest.mark.parametrize("share", [0, 0.7])
@pytest.mark.parametrize(("rows", "groups"), [(0, 1), (5, 300), (1001, 1), (70_001, 2)])
def test_summarize_stages(rows, groups, share, device):
    errors, is_usable = torch.rand(3, rows, groups), torch.rand(rows) < share
    check("_summarize_stages", device, 1e-6, errors=errors, is_usable=is_usable, dim=6, weight=0.25)


@pytest.mark.parametrize("places", [None, [[5, 90], [0, 7], [0, 0]]], ids=["alone", "of_ranks"])
@pytest.mark.parametrize(("rows", "size"), [(0, 9), (7, 40), (300, 9), (3000, 1100)])
def test_find_revivals(rows, size, places, device):
    arguments = {
        "hits": integers(3, 2, size).relu(),
        "idle": integers(3, 2, size).abs(),
        "errors": torch.rand(2, rows, 2),
        "ends": (torch.rand(rows) < 0.8).cumsum(0),
        "calls": torch.tensor([123_456]),
        "places": places and torch.tensor(places),
    }
    check("_find_revivals", device, 1e-6, **arguments, patience=2.0)


def test_no_two_dead_codewords_share_a_candidate(device):
    idle, ends = torch.full((1, 1, 50), 9.0, device=device), torch.arange(1, 174, device=device)
    errors = torch.rand(1, 173, 1, device=device)
    found = torch.ops.torchpq._find_revivals(0 * idle, idle, errors, ends, ends[:1], None, 8.0)
    assert len(found[2].unique()) == 50 * (173 // 50)


@pytest.mark.parametrize("dsub", [1, 3, 70])
def test_aim_codewords(dsub, device):
    """The rank has rows for the first stage alone."""
    arguments = sample("_aim_codewords", "cpu")
    each = arguments["is_dead"].shape
    arguments |= {"means": torch.randn(*each, dsub), "inputs": torch.randn(1, 4, each[1] * dsub)}
    check("_aim_codewords", device, **arguments)


@pytest.mark.parametrize("is_cosine", [False, True])
@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("dsub", [1, 3, 70])
def test_move_codewords(dsub, follows, is_cosine, backend):
    arguments = sample("_move_codewords", "cpu")
    shape = *arguments["hits"].shape, dsub
    arguments |= {"values": torch.randn(shape), "targets": integers(*shape)}
    arguments["targets"][:, :, ::3] = 0
    arguments |= {"follows": follows, "is_cosine": is_cosine}
    check("_move_codewords", backend, 1e-6, **arguments)


@pytest.mark.parametrize("size", ["few", "many"])
def test_follow_rows_in_place(size, device):
    arguments, op = sample("_follow_rows", device, size), torch.ops.torchpq._follow_rows_in_place
    wanted = call("_follow_rows", arguments)
    op(**arguments)
    assert_within(tuple(arguments.values())[:4], wanted)


def test_follow_rows_in_place_declares_what_it_writes(device):
    arguments = tuple(sample("_follow_rows", device).values())
    torch.library.opcheck(torch.ops.torchpq._follow_rows_in_place.default, arguments)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("values", torch.Tensor.half, "values must be float32"),
        ("counts", strided, "counts must be contiguous"),
        ("idle", lambda x: x[1:], "idle must have shape"),
        ("calls", torch.Tensor.int, "calls must be int64"),
        ("ends", lambda x: x[1:], "must have shape"),
    ],
)
def test_follow_rows_in_place_refuses_before_it_writes(name, spoil, message, device):
    arguments = sample("_follow_rows", device)
    arguments[name] = spoil(arguments[name])
    before = changed(arguments, torch.clone)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torchpq._follow_rows_in_place(**arguments)
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)
