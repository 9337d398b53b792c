"""The checks that judge the kernels must themselves notice each kind of wrong answer."""

import pytest
import torch

from leaks import with_peak
from ops.checks import assert_nearest, assert_top_k

NAN, INF = torch.nan, torch.inf


@pytest.mark.parametrize(
    ("scores", "rows", "fault"),
    [
        ([1, 2, INF], [1, 0, -1], "wrong empty slots"),
        ([1, 2, 2], [1, 0, 4], "barred row"),
        ([1, 2, 2.001], [1, 0, 2], "wrong score"),
        ([1, 2, 2], [1, 0, 0], "repeated row"),
        ([1, 2, 2], [1, 2, 0], "out of order"),
        ([1, 2, 2], [1, 0, 3], "better row missed"),
        ([2, 2, 2], [0, 2, 3], "better row missed"),
    ],
)
def test_a_wrong_search_is_noticed(scores, rows, fault):
    all_scores = torch.tensor([[2, 1, 2, 2, NAN]], dtype=torch.float64)
    found = torch.tensor([scores], dtype=torch.float32), torch.tensor([rows])
    with pytest.raises(AssertionError, match=fault):
        assert_top_k(found, all_scores, torch.zeros_like(all_scores), 3, "l2")


@pytest.mark.parametrize("x", [1.0, 0.9999])
def test_a_wrong_code_is_noticed(x):
    with pytest.raises(AssertionError, match="codes 1; wanted 0"):
        assert_nearest(torch.tensor([[1]]), torch.tensor([[x]]), torch.tensor([[[0.0], [2.0]]]))


def test_a_peak_is_seen_after_a_higher_one(device):
    for size in (2**28, 2**26):
        _, peak = with_peak(lambda size=size: torch.ones(size // 4, device=device).sum(), device)
        assert 0.9 * size < peak < 1.5 * size
