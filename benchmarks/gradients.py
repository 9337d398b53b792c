"""Layers beside what they replace, and a search with its backward."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.testing import assert_close

from benchmarks import data
from benchmarks.data import Layout
from benchmarks.measure import Call
from benchmarks.trials import Trial, check_search
from torchpq.nn import PQEmbedding, ShortlistLinear


def with_backward(forward: Call, sources: list[Tensor], upstream: Tensor) -> Call:
    return torch.enable_grad()(lambda: torch.autograd.grad(forward(), sources, upstream))


def search_and_backward(device: str, name: str, layout: Layout, count: int, k: int) -> Trial:
    """By inner product, with gradients for the queries and the codebook."""
    corpus = data.corpus(name, device)
    index = copy.deepcopy(data.index(layout, corpus)).requires_grad_()
    queries = corpus.queries[:count].clone().requires_grad_()
    ids, upstream = check_search(index, queries, k), torch.randn(count, k, device=device)
    call = with_backward(lambda: index(queries, k)[0], [queries, index.codebook], upstream)

    def plainly() -> Tensor:
        return (index.reconstruct(ids) * queries[:, None]).sum(-1)

    wanted = with_backward(plainly, [queries, index.codebook], upstream)()
    assert_close(call(), wanted, rtol=1e-3, atol=1e-3)
    return Trial(call, baseline=partial(index, queries, k))


def embedding(device: str, rows: int, dim: int, m: int, count: int, backward: bool) -> Trial:
    dense, ids = (
        nn.Embedding(rows, dim, device=device),
        torch.randint(rows, (count,), device=device),
    )
    coded, upstream = PQEmbedding.from_embedding(dense, m), torch.randn(count, dim, device=device)
    labels = coded.codes[ids].long() + 256 * torch.arange(m, device=device)
    assert_close(coded(ids), coded.codebook.flatten(0, 1)[labels].flatten(1))

    def call(layer: nn.Module) -> Call:
        forward = partial(layer, ids)
        return with_backward(forward, [*layer.parameters()], upstream) if backward else forward

    if backward:
        sums = upstream.new_zeros(256 * m, dim // m)
        sums.index_add_(0, labels.flatten(), upstream.view(-1, dim // m))
        assert_close(call(coded)()[0].flatten(0, 1), sums, rtol=1e-3, atol=1e-3)
    return Trial(call(coded), {"bytes": upstream.nbytes}, {"nn.Embedding": partial(call, dense)})


def shortlist(device: str, dim: int, rows: int, hash_bits: int, k: int, batch: int) -> Trial:
    like = {"dtype": torch.bfloat16, "device": device}
    dense, h = nn.Linear(dim, rows, bias=False, **like), torch.randn(batch, dim, **like)
    layer = ShortlistLinear.from_linear(dense, hash_bits=hash_bits, k=k)
    logits = layer(h)
    is_scored = logits.isfinite()
    assert bool((is_scored.sum(1) == k).all()), "the shortlist is not k rows"
    assert_close(logits[is_scored], dense(h)[is_scored], rtol=2e-2, atol=2e-2)
    return Trial(partial(layer, h), peers={"nn.Linear": lambda: partial(dense, h)})
