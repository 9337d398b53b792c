"""A cache's step, against one float64 softmax over the decoded and the exact tokens."""

import math

import pytest
import torch

import reference
from ops.checks import FLOATS, assert_within
from ops.inputs import integers
from ops.scans import counting
from ops.test_attention import Attention, attention_arguments

attend = torch.ops.torchpq._attend_to_cache


def cache_arguments(case, exact, device):
    """Queries and key bases are small integers, so that any dtype holds their products."""
    queries, *coded, _ = attention_arguments(case, device)
    key_dim, value_dim = (book.size(1) * book.size(3) for book in coded[2:4])
    leading = case.batch, case.heads, exact
    others = (
        integers(case.heads, key_dim, key_dim, reach=1),
        torch.randn(case.heads, value_dim, value_dim) / value_dim**0.5,
        (torch.randn(*leading, key_dim) * key_dim**0.5).to(case.dtype),
        torch.randn(*leading, value_dim).to(case.dtype),
        torch.rand(case.batch, case.q, exact) < 0.7,
    )
    queries = integers(*queries.shape).to(queries)
    return [queries, *coded, *(x.to(device) for x in others), 1 / key_dim]


def assert_cache_attention(output, arguments):
    """Allows for weights, the coded tokens' result and the output in the queries' dtype."""
    __tracebackhide__ = True
    assert output.dtype == arguments[0].dtype
    sizes = reference._attend_to_cache(
        *(x.abs() if place in (4, 8, 10) else x for place, x in enumerate(arguments))
    )
    slack = (sizes + 1e-3) * (2 * torch.finfo(output.dtype).eps + 3e-5)
    assert_within(output, reference._attend_to_cache(*arguments), slack)


def check_cache_attention(case, exact, device):
    arguments = cache_arguments(case, exact, device)
    with counting() as counts:
        output = attend(*arguments)
    assert_cache_attention(output, arguments)
    return counts


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("exact", [0, 1, 69, 300])
@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 200, "m": 32, "dsub": 4},
        {"tokens": 50, "m": 5, "dsub": 3, "group": 3, "q": 7, "values": (67, 2, 5)},
        {"tokens": 0, "m": 1, "dsub": 1, "group": 1, "q": 2},
    ],
    ids=["usual", "odd", "no codes"],
)
def test_one_softmax_over_both_kinds_of_token(sizes, exact, dtype, backend):
    check_cache_attention(Attention(**sizes, dtype=dtype), exact, backend)


def test_tokens_that_no_query_sees_may_hold_anything(backend):
    arguments = cache_arguments(Attention(50, 4, 4, q=2), 9, backend)
    keys, values, sees = arguments[9:12]
    sees[..., 3] = False
    wanted = attend(*arguments)
    keys[:, :, 3] = values[:, :, 3] = math.nan
    assert_within(attend(*arguments), wanted)


@pytest.mark.parametrize("side", [9, 10], ids=["keys", "values"])
def test_a_nan_that_is_seen_shows(side, backend):
    arguments = cache_arguments(Attention(50, 4, 4), 9, backend)
    arguments[11][0, :, 3] = True
    arguments[side][0, :, 3] = math.nan
    is_nan = attend(*arguments).isnan()
    assert is_nan[0].all() and not is_nan[1:].any()
