import copy

import numpy as np
import pytest
import torch
from torch import nn

import reference
from nn.helpers import Calls, assert_same
from torchpq.nn import PQEmbedding
from torchpq.nn._layers import coded_product
from watch import Watch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_are_the_nearest_codewords(device, dtype):
    table = nn.Embedding(200, 12, device=device, dtype=dtype)
    layer = PQEmbedding.from_embedding(table, 6, 5)
    ids = torch.randint(200, (3, 7), device=device)
    codes = reference.pq_encode(table.weight.detach(), layer.codebook.detach())
    expected = reference.pq_decode(codes, layer.codebook)
    assert_same(
        (layer(ids), layer(ids.int()), layer.weight), (expected[ids], expected[ids], expected)
    )
    assert layer(ids).dtype == dtype
    assert (layer.weight - table.weight).square().mean() < 0.1
    assert (layer.num_embeddings, layer.embedding_dim) == (200, 12)
    assert (layer(ids[:0]).shape, layer(ids[0, 0]).shape) == ((0, 7, 12), (12,))


def test_the_padding_row_is_exact_and_takes_no_gradient(device):
    table = nn.Embedding.from_pretrained(torch.randn(50, 4, device=device), False, padding_idx=-1)
    layer = PQEmbedding.from_embedding(table, 2, 2)
    ids, upstream = torch.tensor([49, 3, 3, 8], device=device), torch.randn(4, 4, device=device)
    assert layer.padding_idx == 49
    assert_same(layer(ids)[0], table.weight[49])
    plain = reference.pq_decode(layer.codes, layer.codebook)[ids[1:]]
    torch.testing.assert_close(
        torch.autograd.grad(layer(ids), layer.codebook, upstream),
        torch.autograd.grad(plain, layer.codebook, upstream[1:]),
    )


def test_it_keeps_the_tables_settings():
    table = nn.Embedding.from_pretrained(10 * torch.randn(4, 2), freeze=True, max_norm=1.0)
    layer = PQEmbedding.from_embedding(table, 1, 2)
    assert not layer.codebook.requires_grad
    torch.testing.assert_close(layer.weight, table(torch.arange(4)))


def test_wrong_calls():
    layer = PQEmbedding.from_embedding(nn.Embedding(10, 4), 2, 2)
    for outside in (-1, 10):
        with pytest.raises(IndexError):
            layer(torch.tensor([outside]))
    with pytest.raises(ValueError, match="256 rows for bits=8, but x has 10"):
        PQEmbedding.from_embedding(nn.Embedding(10, 4), 2)
    with pytest.raises(TypeError, match=r"must be an nn\.Embedding, got Linear"):
        PQEmbedding.from_embedding(nn.Linear(4, 4), 2)
    with pytest.raises(RuntimeError, match="use from_embedding"):
        PQEmbedding(10, 4, 2)(torch.tensor([0]))


def test_narrow_numpy_sizes_do_not_overflow():
    assert PQEmbedding(3, 128, np.uint8(64), np.uint8(8)).codes.shape == (3, 64)


def test_fx_traces_it_as_it_does_an_embedding():
    layer, ids = PQEmbedding.from_embedding(nn.Embedding(10, 4, 0), 2, 2), torch.arange(10)
    assert_same(torch.fx.symbolic_trace(layer)(ids), layer(ids))


def padded_layer(device):
    return PQEmbedding.from_embedding(nn.Embedding(50, 6, 3, device=device), 3, 3)


def nearest(layer, x):
    codebook = layer.codebook.detach()
    return reference.pq_decode(reference.pq_encode(x, codebook), codebook)


def test_update_changes_the_named_rows_alone(device):
    layer, x = padded_layer(device), torch.randn(3, 6, device=device)
    expected = layer.weight.detach()
    expected[[9, 0]], expected[3] = nearest(layer, x[:2]), x[2]
    layer.update([9, 0, 3], x.cpu().numpy())
    layer.update([], x[:0])
    assert_same(layer.weight, expected)


def test_appended_rows_are_looked_up_and_saved(device):
    layer, x = padded_layer(device), torch.randn(2, 2, 6, device=device)
    smaller = copy.deepcopy(layer)
    ids = layer.append(x)
    assert (ids.tolist(), layer.num_embeddings) == ([[50, 51], [52, 53]], 54)
    assert_same((layer(ids), layer.weight[:50]), (nearest(layer, x), smaller.weight))
    smaller.load_state_dict(layer.state_dict())
    assert_same(smaller.weight, layer.weight)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda it, x: it.update([1, 50], x), IndexError, "ids must be 0 to 49, got 50"),
        (lambda it, x: it.update([1, -1], x), IndexError, "got -1"),
        (lambda it, x: it.update([4, 4], x), ValueError, "4 repeats"),
        (lambda it, x: it.update([4], x), ValueError, r"vectors must have shape \[1, 6\]"),
        (lambda it, x: it.update([1.0, 2.0], x), TypeError, "ids must hold int64"),
        (lambda it, x: it.update([3, 4], x / 0), ValueError, "row 0 of vectors is not finite"),
        (lambda it, x: it.append(x / 0), ValueError, "row 0 of vectors is not finite"),
        (lambda it, x: it.append(x[:, :5]), ValueError, "vectors must have shape"),
        (lambda it, x: it.logits(x[:, :5]), ValueError, "h must have shape"),
    ],
)
def test_a_refused_change_leaves_the_table(device, change, error, message):
    layer = padded_layer(device)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        change(layer, torch.randn(2, 6, device=device))
    assert_same(layer.state_dict(), before)


def test_logits_and_two_orders_of_gradients_are_those_of_the_table(device, monkeypatch):
    monkeypatch.setattr(coded_product, "chunk_rows", lambda *_: 16)
    layer = padded_layer(device).double()
    h = torch.randn(2, 4, 6, device=device, dtype=torch.float64, requires_grad=True)

    def derivatives(logits):
        leaves = h, layer.codebook
        first = torch.autograd.grad(logits.logsumexp(-1).sum(), leaves, create_graph=True)
        return logits, first, torch.autograd.grad(sum(it.square().sum() for it in first), leaves)

    torch.testing.assert_close(derivatives(layer.logits(h)), derivatives(h @ layer.weight.T))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(layer.logits)(h[0, 0]), layer.weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_logits_keep_no_table_and_follow_autocast_and_scripts(device):
    layer, h = padded_layer(device), torch.randn(2, 6, device=device, requires_grad=True)
    expected = torch.jit.script(layer).logits(h)
    compiled = torch.compile(layer.logits, backend="aot_eager", fullgraph=True)
    compiled(h)
    for product in (layer.logits, compiled):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            logits = product(h)
        torch.testing.assert_close(logits, expected)
        assert 0 < sum(it.numel() for it in saved if it.is_floating_point()) < 50 * 6
    with torch.autocast(device, torch.bfloat16):
        logits = layer.logits(h)
    assert logits.dtype == torch.bfloat16
    logits.sum().backward()
    torch.testing.assert_close(h.grad[0], layer.weight.sum(0), atol=0.2, rtol=0.02)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["trace", "export", "strict export"])
def test_recorded_logits_have_both_gradients(how, device):
    model = Calls(padded_layer(device), "logits")
    h = torch.randn(2, 6, device=device, requires_grad=True)
    if how == "trace":
        graph = torch.jit.trace(model, h)
    else:
        graph = torch.export.export(model, (h,), strict=how != "export").module()

    def gradients(module):
        return torch.autograd.grad(module(h).logsumexp(-1).sum(), (h, module.layer.codebook))

    torch.testing.assert_close(gradients(graph), gradients(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_lookup_and_its_backward_are_fused(device, dtype):
    layer = PQEmbedding.from_embedding(torch.nn.Embedding(90, 12), 3, 4).to(device, dtype)
    ids = torch.randint(90, (7, 50), device=device)
    upstream = torch.randint(-2, 3, (7, 50, 12), device=device).to(dtype)
    with Watch() as watch:
        layer(ids).backward(upstream)
    assert {"_take_rows", "pq_decode", "_codebook_gradients"} <= watch.names
    assert "unpack_codes" not in watch.names
    exact = layer.codebook.detach().double().requires_grad_()
    reference.pq_decode(layer.codes[ids], exact).backward(upstream.double())
    assert_same(layer.codebook.grad, exact.grad.to(dtype))
