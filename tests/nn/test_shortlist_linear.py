import math

import pytest
import torch
from torch import nn

from nn.helpers import assert_same
from torchpq.nn import ShortlistLinear


def agreement(layer, linear, h):
    return (layer(h).argmax(-1) == linear(h).argmax(-1)).float().mean()


@pytest.mark.parametrize("bias", [False, True])
def test_shortlisted_logits_and_their_gradients_are_the_dense_ones(device, bias):
    linear = nn.Linear(16, 300, bias, device=device)
    layer = ShortlistLinear.from_linear(linear, hash_bits=100, k=20)
    h = torch.randn(2, 3, 16, device=device, requires_grad=True)
    logits, ids = layer.shortlist(h)
    expected = linear(h).gather(-1, ids)
    assert ids.shape == (2, 3, 20)
    assert (ids.diff() > 0).all()
    torch.testing.assert_close(logits, expected)
    assert_same(layer(h), torch.full((2, 3, 300), -math.inf).to(h).scatter(-1, ids, logits))
    leaves = [h, *linear.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(layer(h).logsumexp(-1).sum(), leaves),
        torch.autograd.grad(expected.logsumexp(-1).sum(), leaves),
    )
    assert (layer(h[0, 0]).shape, layer(h[:0]).shape) == ((300,), (0, 3, 300))


def test_k_beyond_the_rows_is_the_dense_layer(device):
    linear, h = nn.Linear(16, 300, device=device), torch.randn(500, 16, device=device)
    torch.testing.assert_close(ShortlistLinear.from_linear(linear, k=1000)(h), linear(h))


@torch.no_grad()
def test_a_large_common_direction_does_not_blind_it(device):
    linear, h = nn.Linear(32, 2000, device=device), torch.randn(200, 32, device=device)
    linear.weight[:, 0] = 1 + 1e-4 * torch.randn(2000)
    h[:, 0] += 300
    assert agreement(ShortlistLinear.from_linear(linear, k=50), linear, h) > 0.95


@torch.no_grad()
@pytest.mark.parametrize("mask", [None, -1e9, -math.inf])
def test_the_bias_counts_in_the_choice(device, mask):
    linear, h = nn.Linear(32, 2000, device=device), torch.randn(200, 32, device=device)
    linear.bias.normal_(std=2)
    if mask:
        linear.bias[:20] = mask
    assert agreement(ShortlistLinear.from_linear(linear, k=50), linear, h) > 0.95


@torch.no_grad()
def test_rehash_follows_shared_weights(device):
    linear, h = nn.Linear(32, 2000, device=device), torch.randn(200, 32, device=device)
    layer = ShortlistLinear.from_linear(linear, k=50)
    assert layer.weight is linear.weight
    linear.reset_parameters()
    assert agreement(layer, linear, h) < 0.2
    assert agreement(layer.rehash(), linear, h) > 0.95


def test_dtypes_follow_the_dense_layer(device):
    linear, h = nn.Linear(16, 300, device=device), torch.randn(4, 16, device=device)
    layer = ShortlistLinear.from_linear(linear)
    with torch.autocast(device, torch.bfloat16):
        assert layer(h).dtype == linear(h).dtype
    assert layer.bfloat16()(h.bfloat16()).dtype == torch.bfloat16
    assert ShortlistLinear.from_linear(linear)(h.bfloat16()).dtype == torch.bfloat16


@torch.no_grad()
def test_degenerate_weights():
    linear = nn.Linear(4, 3)
    linear.weight.zero_()
    linear.bias.zero_()
    assert ShortlistLinear.from_linear(linear, k=2)(torch.ones(4)).tolist() == [0, 0, -math.inf]
    linear.weight[1, 1] = math.nan
    with pytest.raises(ValueError, match="must be finite"):
        ShortlistLinear.from_linear(linear)
