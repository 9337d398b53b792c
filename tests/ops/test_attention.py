"""pq_attention, against float64 attention over the decoded tokens."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import reference
import torchpq
from ops.checks import FLOATS, ROUNDING, assert_within
from ops.inputs import Case, cases, moved, random_bytes, shifted
from ops.scans import counting

HALVES = FLOATS[1:]


@dataclass(frozen=True)
class Attention(Case):
    tokens: int
    m: int
    dsub: int
    group: int = 4
    q: int = 1
    batch: int = 3
    heads: int = 2
    bits: int = 8
    values: tuple | None = None  # their own m, dsub and bits
    dtype: torch.dtype = torch.float32
    spread: float = 3  # of the logits
    scale: float | None = None


def attention_arguments(case, device):
    def side(m, dsub, bits):
        codes = random_bytes(case.batch, case.heads, case.tokens, math.ceil(m * bits / 8))
        return codes, torch.randn(case.heads, m, 2**bits, dsub).to(case.dtype)

    layout = case.m, case.dsub, case.bits
    (key_codes, key_book), (value_codes, value_book) = side(*layout), side(*case.values or layout)
    queries = torch.randn(case.batch, case.heads * case.group, case.q, case.m * case.dsub)
    starts, ends = torch.randint(case.tokens + 1, (2, case.batch)).sort(0).values
    starts[:1], ends[:1] = 0, case.tokens
    ends[2:3] = starts[2:3]
    queries = (queries * case.spread).to(case.dtype)
    tensors = [queries, key_codes, value_codes, key_book, value_book, starts, ends]
    return [*moved(tensors, device), case.scale]


def assert_attention(found, arguments):
    """Allows for logits summed in float32, and for weights and output in the queries' dtype."""
    __tracebackhide__ = True
    queries, _, _, key_book, value_book, _, _, scale = arguments
    output, lse = found
    assert (output.dtype, lse.dtype) == (queries.dtype, torch.float32)
    wanted, wanted_lse = reference.pq_attention(*arguments)
    sizes, _ = reference.pq_attention(*arguments[:4], value_book.abs(), *arguments[5:])
    lengths = queries.double().norm(dim=-1) * key_book.double().square().mean().sqrt()
    logit_slack = 16 * ROUNDING * (1 + lengths * abs(scale or queries.size(-1) ** -0.5) * 4)
    assert_within(
        lse, wanted_lse, logit_slack + 4 * ROUNDING * wanted_lse.nan_to_num(0, 0, 0).abs()
    )
    relative = torch.finfo(queries.dtype).eps + 2 * logit_slack[..., None]
    assert_within(output, wanted, (sizes + 1e-3) * relative)


def check_attention(case, device):
    arguments = attention_arguments(case, device)
    with counting() as counts:
        found = torchpq.pq_attention(*arguments)
    assert_attention(found, arguments)
    return counts


def has_panels():
    return torch.cuda.get_device_capability() == (9, 0)


def check_tiles_with_float32_codebooks(dtype, device):
    arguments = attention_arguments(Attention(70, 5, 4, dtype=dtype), device)
    arguments[3:5] = [book.float() for book in arguments[3:5]]
    with counting() as counts:
        found = torchpq.pq_attention(*arguments)
    assert_attention(found, arguments)
    return counts


@cases(
    [
        *(Attention(77, 8, 4, group=group) for group in (1, 2, 3, 4, 7, 9)),
        *(Attention(tokens, 4, 4) for tokens in (0, 1, 31, 32, 33)),
        *(Attention(70, 5, 3, bits=bits) for bits in (1, 4, 6, 11)),
        *(Attention(70, 10, 8, dtype=dtype) for dtype in FLOATS),
        Attention(70, 1, 1),
        Attention(70, 2, 2, bits=16, heads=1),
        Attention(70, 12, 16, values=(35, 4, 5)),
        Attention(70, 7, 2, values=(3, 91, 8), heads=3),
        Attention(70, 4, 4, q=67, group=2),
        *(Attention(70, 4, 4, scale=scale) for scale in (0.0, -0.3, 2.0)),
        *(Attention(70, 4, 4, **{size: 0}) for size in ("batch", "q", "group")),
    ]
)
def test_any_shape(case, backend):
    check_attention(case, backend)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@cases(
    [
        *(Attention(203, 24, 4, group=group) for group in (1, 16, 17, 40, 70, 130)),
        *(Attention(tokens, 5, 4) for tokens in (0, 1, 15, 17, 64, 65, 3000)),
        *(Attention(70, 9, dsub, bits=bits) for dsub, bits in ((1, 2), (2, 4), (3, 6), (8, 11))),
        Attention(203, 64, 4),
        Attention(203, 32, 4, q=40),
        Attention(203, 72, 8, values=(64, 8, 8), heads=1, group=128),
        Attention(70, 7, 2, values=(3, 91, 8), heads=3),
        Attention(2100, 20, 4, spread=300),
        Attention(70, 4, 4, scale=-0.3),
    ]
)
def test_other_shapes_in_half_precision_take_tiles(case, dtype):
    assert check_attention(replace(case, dtype=dtype), "cuda")["in_tiles"]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@cases(
    [
        *(Attention(700, m, 4, q=70) for m in (1, 16, 20, 24, 32, 33, 48, 64)),
        Attention(300, 24, 8, q=50, values=(67, 3, 8)),
        Attention(9, 8, 4, q=1000),
        *(Attention(tokens, 8, 4, q=33) for tokens in (256, 257, 383, 384, 1025)),
        *(Attention(300, 9, dsub, q=64, bits=bits) for dsub, bits in ((1, 2), (2, 4), (3, 11))),
        Attention(300, 7, 2, q=50, values=(3, 37, 8), heads=3),
        Attention(300, 16, 8, q=50, values=(5, 2, 8)),
        Attention(300, 16, 4, q=40, batch=40),
        *(Attention(2100, 20, 4, q=40, spread=spread) for spread in (0.01, 300)),
        *(Attention(300, 4, 4, q=40, scale=scale) for scale in (0.0, -0.3)),
    ]
)
def test_many_queries_take_panels(case, dtype):
    assert check_attention(replace(case, dtype=dtype), "cuda")["in_panels"] == has_panels()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("batch", "tokens"), [(3, 8193), (5, 30_000), (70, 9000)])
def test_panels_in_several_rounds(batch, tokens, dtype):
    case = Attention(tokens, 16 if batch > 3 else 50, 4, q=33, batch=batch, dtype=dtype)
    rounds = math.ceil(tokens / 8192) * (2 if batch == 70 else 1)
    assert check_attention(case, "cuda")["in_panels"] >= rounds * has_panels()


@pytest.mark.cuda
def test_panels_do_not_grow_with_the_context():
    def peak(tokens):
        arguments = attention_arguments(Attention(tokens, 16, 4, q=40), "cuda")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torchpq.pq_attention(*arguments)
        return torch.cuda.max_memory_allocated() - before

    assert peak(200_000) < 1.1 * peak(10_000)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("group", [1, 4, 5, 8, 11])
@pytest.mark.parametrize("dsub", [2, 4, 8])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_shapes_of_language_models(dim, dsub, group, dtype, device):
    counts = check_attention(Attention(203, dim // dsub, dsub, group, dtype=dtype), device)
    if device == "cuda" and torch.cuda.get_device_capability() in ((8, 0), (9, 0), (10, 0)):
        assert counts["in_fragments"], counts


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("spread", [0.01, 3, 300])
def test_long_ranges_are_split(spread, dtype, backend):
    counts = check_attention(Attention(2100, 16, 4, dtype=dtype, spread=spread), backend)
    assert counts["splits"] > 1, counts


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [1, 9, 20, 40, 100])
def test_teams_of_each_size(batch):
    counts = check_attention(Attention(600, 16, 4, batch=batch, heads=8, dtype=torch.half), "cuda")
    assert counts["teams"] or not counts["in_fragments"], counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_many_rows_are_not_split(dtype, device):
    case = Attention(70, 16, 4, batch=600, group=1, heads=8, dtype=dtype)
    assert check_attention(case, device)["splits"] == 1


def test_scratch_does_not_grow_with_the_context(device):
    """The partial results of the splits are all of it."""
    case = Attention(300_000, 1, 1, batch=1, heads=1)
    short, long = (
        check_attention(replace(case, tokens=tokens), device) for tokens in (300_000, 600_000)
    )
    assert short["splits"] == long["splits"] > 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("level", [-3000, 3000])
@pytest.mark.parametrize(("m", "q"), [(16, 1), (20, 1), (8, 33)])
def test_logits_that_rise_far_from_zero(m, q, level, dtype, backend):
    """Each token outweighs those before it, so the sums are rescaled all the way."""
    arguments = attention_arguments(Attention(256, m, 4, q=q, dtype=dtype, scale=1.0), backend)
    queries, key_codes, _, key_book, *_ = arguments
    queries[..., :2] = torch.tensor([1, level / 8])
    key_book[:, 0, :, 0], key_book[:, 0, :, 1] = torch.arange(256), 8
    key_codes[..., 0] = torch.arange(256)
    assert_attention(torchpq.pq_attention(*arguments), arguments)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@cases([Attention(90, 16, 4), Attention(90, 19, 4), Attention(300, 7, 4, q=33)])
def test_nan_stays_in_its_row_and_range(case, dtype, backend):
    arguments = attention_arguments(replace(case, dtype=dtype), backend)
    queries, key_codes, value_codes, key_book, value_book, starts, ends, _ = arguments
    starts[:], ends[:] = 7, 70
    for codes in (key_codes, value_codes):
        codes[:] = 255
        codes[:, :, 7:70] = random_bytes(*codes[:, :, 7:70].shape) // 2
    wanted = torchpq.pq_attention(*arguments)
    key_book[:, :, 255] = value_book[:, :, 255] = queries[1, 2, 0, 5] = math.nan
    for result in wanted:
        result[1, 2, 0] = math.nan
    assert_within(torchpq.pq_attention(*arguments), wanted)


def test_two_ranges_merge_by_their_lse(device):
    *tensors, starts, ends, _ = attention_arguments(Attention(90, 4, 4, batch=2), device)
    middles = (starts + ends) // 2
    parts = [torchpq.pq_attention(*tensors, *it) for it in ((starts, middles), (middles, ends))]
    outputs, lses = map(torch.stack, zip(*parts, strict=True))
    merged = (outputs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)
    torch.testing.assert_close(merged, torchpq.pq_attention(*tensors, starts, ends))


@pytest.mark.parametrize("moved_at", range(5))
@cases([Attention(70, 16, 4), Attention(300, 16, 4, q=33)])
def test_half_precision_at_odd_addresses(case, moved_at, device):
    arguments = attention_arguments(replace(case, dtype=torch.float16), device)
    arguments[moved_at] = shifted(arguments[moved_at])
    assert_attention(torchpq.pq_attention(*arguments), arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_wild_ranges_are_clamped(dtype):
    *tensors, _, _, _ = attention_arguments(Attention(70, 16, 4, dtype=dtype), "cuda")
    starts, ends = torch.tensor([[-(2**63), 2**63 - 1, 9], [2**63 - 1, 5, -3]], device="cuda")
    clamped = torch.tensor([[0, 0, 0], [70, 0, 0]], device="cuda")
    wanted = torchpq.pq_attention(*tensors, *clamped)
    assert_within(torchpq.pq_attention(*tensors, starts, ends), wanted)
