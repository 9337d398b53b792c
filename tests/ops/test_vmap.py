"""torch.vmap of each op is a loop over it."""

import pytest
import torch

import torchpq
from ops.checks import assert_within
from ops.samples import PUBLIC_OPS

pytestmark = pytest.mark.filterwarnings("error")


def calls(device):
    """Each op, with tensors that have a first dimension of 3 to map over."""
    x, codebook = torch.randn(3, 5, 8, device=device), torch.randn(3, 2, 16, 4, device=device)
    codes = torch.randint(256, (3, 9, 1), dtype=torch.uint8, device=device)
    mask, bounds = torch.rand(3, 9, device=device) < 0.7, torch.tensor([0, 4, 9], device=device)

    def ivfpq_search(queries, probes, codebook):
        return torchpq.ivfpq_search(
            queries, probes, x[0, :2], codebook, codes[0], bounds[:-1], bounds[1:], 3
        )

    def pq_attention(queries, codes, codebook):
        tokens, books = codes[None, None], codebook[None]
        return torchpq.pq_attention(
            queries[None, None], tokens, tokens, books, books, bounds[1:2], bounds[2:]
        )

    return {
        "pq_attention": (pq_attention, x, codes, codebook),
        "l2norm": (torchpq.l2norm, x),
        "argmax": (torchpq.argmax, x),
        "lsh_encode": (torchpq.lsh_encode, x),
        "pq_encode": (torchpq.pq_encode, x, codebook),
        "pq_decode": (torchpq.pq_decode, codes, codebook),
        "pack_codes": (lambda i: torchpq.pack_codes(i, 9), codes.long()),
        "unpack_codes": (lambda c: torchpq.unpack_codes(c, 2, 4), codes),
        "sq_encode": (lambda x: torchpq.sq_encode(x, 4), x),
        "sq_decode": (lambda c, s: torchpq.sq_decode(c, s, 2, 4), codes[:, :5], x[..., 0]),
        "adc_table": (lambda q, c: torchpq.adc_table(q, c, "ip"), x, codebook),
        "adc_scan": (torchpq.adc_scan, torch.randn(3, 3, 5, 2, 16, device=device), codes),
        "knn": (lambda q, p: torchpq.knn(q, p, 2), x, x.flip(0)),
        "pq_search": (
            lambda q, b, m: torchpq.pq_search(q, b, codes[0], 4, mask=m),
            x,
            codebook,
            mask,
        ),
        "ivfpq_search": (ivfpq_search, x, torch.randint(2, (3, 5, 1), device=device), codebook),
        "hamming_topk": (lambda q, c: torchpq.hamming_topk(q, c, 4), codes.flip(0), codes),
    }


@pytest.mark.parametrize("name", PUBLIC_OPS)
def test_vmap_over_any_arguments_is_a_loop(name, device):
    op, *tensors = calls(device)[name]
    for choice in range(1, 2 ** len(tensors)):
        mapped = [bool(choice >> place & 1) for place in range(len(tensors))]
        pairs = list(zip(tensors, mapped, strict=True))
        loop = [op(*(t[item if is_mapped else 0] for t, is_mapped in pairs)) for item in range(3)]
        arguments = [t.movedim(0, -1) if is_mapped else t[0] for t, is_mapped in pairs]
        result = torch.vmap(op, tuple(-1 if is_mapped else None for is_mapped in mapped))(
            *arguments
        )
        items = zip(*result, strict=True) if isinstance(result, tuple) else result
        torch.testing.assert_close(list(items), loop)


def test_nested_vmap(device):
    x = torch.randn(2, 3, 4, device=device)
    assert_within(torch.vmap(torch.vmap(torchpq.argmax), 1)(x), x.argmax(-1).T)


def test_the_mapped_dimension_is_never_reduced():
    with pytest.raises(RuntimeError, match="x must have shape"):
        torch.vmap(torchpq.l2norm)(torch.ones(3))
