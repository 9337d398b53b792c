import numpy as np
import pytest
import torch
from torch import nn

import reference
from nn.helpers import assert_same
from torchpq.nn import PQEmbedding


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
