import copy
import math

import pytest
import torch
from torch import nn

from nn.helpers import assert_same
from torchpq.nn import ShortlistLinear, from_state_dict
from watch import Watch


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


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inference_is_two_ops_with_the_logits_of_the_shortlist(device, dtype):
    like = {"device": device, "dtype": dtype}
    layer = ShortlistLinear.from_linear(nn.Linear(16, 5000, **like), hash_bits=100, k=20)
    h = torch.randn(2, 3, 16, **like)
    with Watch() as watch:
        dense = layer(h)
    assert watch.ops == ["_hash_inputs", "_shortlist_logits"]
    logits, ids = layer.shortlist(h)
    assert_same(dense, torch.full_like(dense, -math.inf).scatter(-1, ids, logits))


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


def test_included_rows_displace_the_worst(device):
    linear, h = nn.Linear(16, 300, device=device), torch.randn(5, 16, device=device)
    layer, by_rank = ShortlistLinear.from_linear(linear, hash_bits=32), []
    for layer.k in range(11):
        by_rank.append(layer.shortlist(h)[1].tolist())
    include = {299, 0, by_rank[1][0][0], by_rank[10][1][4]}
    layer.include = torch.tensor([*include, 0])
    logits, ids = layer.shortlist(h)
    for query, found in enumerate(ids.tolist()):
        unions = [sorted(include | set(best[query])) for best in by_rank]
        assert found == next(rows for rows in unions if len(rows) == 10)
    torch.testing.assert_close(logits, linear(h).gather(-1, ids))
    layer.k = len(include) - 1
    with pytest.raises(ValueError, match="include names 4 rows, more than k=3"):
        layer(h)
    layer.include = None
    assert layer.shortlist(h)[1].tolist() == by_rank[3]
    for wrong in ([300], [-1], [[1]]):
        with pytest.raises(ValueError, match="include must"):
            layer.include = torch.tensor(wrong)


def test_a_loss_and_constrained_decoding_need_exact_or_include(device):
    linear, h = nn.Linear(16, 300, device=device), torch.randn(5, 16, device=device)
    layer, labels = ShortlistLinear.from_linear(linear, k=10), linear(h).argmin(-1)
    assert nn.functional.cross_entropy(layer(h), labels).isinf()
    layer.include = labels
    assert_same(layer(h)[:, labels].argmax(-1), linear(h)[:, labels].argmax(-1))
    layer.exact = True
    assert_same(layer(h), linear(h))
    assert_same(layer.shortlist(h), (linear(h), torch.arange(300).expand(5, -1)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("exact", [False, True])
def test_include_and_exact_are_saved_scripted_and_exported(device, exact):
    layer = ShortlistLinear.from_linear(nn.Linear(16, 300), k=10)
    plain, h = copy.deepcopy(layer).to(device), torch.randn(5, 16, device=device)
    layer.include, layer.exact = torch.tensor([7, 5]), exact
    state, loaded = layer.to(device).state_dict(), copy.deepcopy(plain)
    loaded.load_state_dict(state)
    twins = [loaded, from_state_dict(state), copy.deepcopy(layer), torch.jit.script(layer)]
    for twin in (*twins, torch.export.export(layer, (h,)).module()):
        torch.testing.assert_close(twin(h), layer(h))
    with pytest.raises(RuntimeError, match="include must hold rows 0 to 299, got 300"):
        plain.load_state_dict(state | {"include": torch.tensor([300])})
    loaded.load_state_dict(plain.state_dict())
    assert (loaded.include, loaded.exact) == (None, False)


def test_no_row_is_gathered_before_backward_which_serves_a_tied_weight(device):
    linear = torch.nn.Linear(24, 90, device=device)
    layer = ShortlistLinear.from_linear(linear, hash_bits=64, k=9)
    h = linear.weight[:5].tanh()
    with Watch() as watch:
        logits, rows = layer.shortlist(h)
    assert "_row_products" in watch.names
    assert "embedding" not in watch.names
    found, expected = (
        torch.autograd.grad(x.square().sum(), [*linear.parameters()], retain_graph=True)
        for x in (logits, linear(h).gather(1, rows))
    )
    torch.testing.assert_close(found, expected)
