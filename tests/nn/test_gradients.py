import math

import pytest
import torch

from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    decoded_rows,
    filled,
    fitted,
    four_corners,
    pair_scores,
    refining_rows,
    vectors,
)
from watch import Watch

scored_kinds = pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "hamming"])


def gradients(index, queries, upstream, **options):
    queries = queries.clone().requires_grad_()
    index.requires_grad_(True).zero_grad()
    scores, ids = index(queries, **options)
    scores.backward(upstream)
    return ids, queries.grad, getattr(index, "codebook", queries.detach()).grad


@scored_kinds
def test_gradients_are_those_of_a_plain_decode(kind, device):
    index, queries = filled(kind, device), vectors(6, 2, device)
    index.remove(torch.arange(90))
    upstream = torch.randn(6, 10, device=device)
    ids, query_grad, codebook_grad = gradients(index, queries, upstream, exclude=[99, 102])

    state, metric = index.state_dict(), getattr(index, "metric", "ip")
    exact = queries.double().requires_grad_()
    codebook = state.get("codebook", exact).detach().double().requires_grad_()
    rows = refining_rows(state) if index.refine else decoded_rows(state, codebook)
    winners = rows[(ids[..., None] == state["ids"]).byte().argmax(-1)]
    pair_scores(exact, winners, metric).backward(upstream)
    torch.testing.assert_close(query_grad, exact.grad.float(), rtol=1e-4, atol=1e-4)
    if index.refine or "codebook" not in state:
        assert codebook_grad is None
    else:
        torch.testing.assert_close(codebook_grad, codebook.grad.float(), rtol=1e-4, atol=1e-4)


@scored_kinds
def test_backward_is_fused_and_decodes_no_winner(kind, device):
    index, queries = filled(kind, device).requires_grad_(True), vectors(60, 2, device)
    with Watch() as watch:
        _, _, codebook_grad = gradients(index, queries, torch.ones(60, 10, device=device))
    assert "_query_gradients" in watch.names
    assert ("_codebook_gradients" in watch.names) == (codebook_grad is not None)
    assert not watch.names & {"unpack_codes", "pq_decode", "sq_decode", "embedding_dense_backward"}


@pytest.mark.parametrize("kind", ["flat", "ivf-cosine-rotate"])
def test_a_batch_of_upstream_gradients(kind, device):
    index, queries = filled(kind, device).requires_grad_(True), vectors(3, 2, device)
    sources = queries.requires_grad_(), index.codebook
    result = index(queries)[0] + index.reconstruct(index.ids[:3])[:, :10]
    upstreams = torch.randn(2, 3, 10, device=device)
    each = [torch.autograd.grad(result, sources, it, retain_graph=True) for it in upstreams]
    together = torch.autograd.grad(result, sources, upstreams, is_grads_batched=True)
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    torch.testing.assert_close(together, expected, rtol=1e-4, atol=1e-4)


def test_a_step_between_a_search_and_its_backward_changes_nothing(device):
    index, queries = filled("ivf", device).requires_grad_(True), vectors(3, 2, device)
    (expected,) = torch.autograd.grad(index(queries)[0].sum(), index.codebook)
    scores = index(queries)[0].mul_(1)
    for written in (index.codebook.detach(), index.centroids, queries):
        written.mul_(2)
    assert_same(torch.autograd.grad(scores.sum(), index.codebook)[0], expected)


@scored_kinds
def test_scores_keep_their_bits_and_are_tracked_only_on_request(kind, device):
    index, queries = filled(kind, device), vectors(6, 2, device)
    plain = index(queries)
    assert plain[0].grad_fn is None
    assert_same(index(queries.requires_grad_()), plain)
    with torch.no_grad():
        assert index.requires_grad_(True)(queries)[0].grad_fn is None


@pytest.mark.parametrize("refine", [0, 2])
def test_empty_slots_take_no_gradient(device, refine):
    index, query = four_corners(device, refine=refine), torch.tensor([1.0, 2], device=device)
    upstream = torch.tensor([1, math.nan, math.inf], device=device)
    ids, query_grad, codebook_grad = gradients(index, query, upstream, k=3, allow=[0])
    assert (ids.tolist(), query_grad.tolist()) == ([0, -1, -1], [2, 4])
    if not refine:
        assert codebook_grad.flatten(1).tolist() == [[-2, 0], [-4, 0]]


@scored_kinds
def test_nan_and_zero_queries_poison_no_gradient(kind, device):
    queries = vectors(3, 2, device)
    queries[0, 0], queries[1] = math.nan, 0
    for index in (filled(kind, device), fitted(kind, device)):
        _, query_grad, codebook_grad = gradients(index, queries, torch.ones(3, 10, device=device))
        assert query_grad.abs().max() < 1000
        assert not query_grad[0].any()
        assert codebook_grad is None or codebook_grad.isfinite().all()


@pytest.mark.parametrize("kind", ["flat", "ivf-cosine-rotate"])
def test_the_next_search_sees_an_optimizer_step(kind, device):
    index, queries = filled(kind, device).requires_grad_(True), vectors(6, 2, device)
    before = index(queries)[0]
    before.sum().backward()
    torch.optim.SGD(index.parameters(), 0.05).step()
    assert not torch.allclose(assert_searches_right(index, queries)[0], before)


@scored_kinds
def test_backward_survives_changes_to_the_index(kind, device):
    index, queries = filled(kind, device), vectors(6, 2, device).requires_grad_()
    (expected,) = torch.autograd.grad(index(queries)[0].sum(), queries)
    scores, ids = index(queries)
    index.add(vectors(5, 3), ids[0, :5], replace=True)
    index.remove(ids)
    assert_same(torch.autograd.grad(scores.sum(), queries)[0], expected)


@pytest.mark.parametrize("kind", ["flat", "ivf", "ivf-rotate-refine"])
def test_what_backward_keeps_does_not_grow_with_the_index(kind):
    def saved_bytes(index):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.untyped_storage().nbytes()), lambda _: None
        ):
            index.requires_grad_(True)(vectors(4, 2).requires_grad_())
        return sum(sizes)

    large = filled(kind)
    large.add(vectors(5000, 3))
    assert saved_bytes(large) == saved_bytes(filled(kind)) > 0


@scored_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_training_under_autocast(kind, dtype, device):
    index, encoder = filled(kind, device), torch.nn.Linear(DIM, DIM, device=device)
    upstream = torch.ones(6, 10, device=device)
    with torch.autocast(device, dtype):
        queries = encoder(vectors(6, 2, device))
        inside = gradients(index, queries.detach(), upstream)
        scores = index(queries)[0]
    assert (queries.dtype, scores.dtype) == (dtype, torch.float32)
    assert_same(inside, gradients(filled(kind, device), queries.detach(), upstream))
    scores.sum().backward()
    assert encoder.weight.grad.any()


@pytest.mark.filterwarnings("ignore:.*batching rule for aten..take")
@pytest.mark.parametrize("kind", ["ivf", "flat-cosine-refine"])
def test_function_transforms(kind, device):
    index, queries = filled(kind, device), vectors(4, 2, device)
    each = torch.vmap(torch.func.grad(lambda query: index(query)[0].sum()))(queries)
    torch.testing.assert_close(each, gradients(index, queries, torch.ones(4, 10).to(queries))[1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["flat", "ivf-cosine-rotate", "flat-cosine-refine"])
def test_forward_mode_agrees_with_backward(kind, device):
    index, queries = filled(kind, device), vectors(4, 2, device)
    expected = gradients(filled(kind, device), queries, torch.ones(4, 10, device=device))[1]
    with torch.no_grad():  # which forward mode ignores
        forward = torch.func.jacfwd(lambda x: index(x)[0].sum())(queries)
    torch.testing.assert_close(forward, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["flat-narrow", "ivf-cosine-rotate", "scalar-cosine-refine"])
def test_second_derivatives(kind, device):
    index, query = filled(kind, device), vectors(1, 2, device)[0]
    found = index.reconstruct(index(query)[1], refined=index.refine > 0).double()
    hessian = torch.autograd.functional.hessian
    expected = hessian(lambda x: pair_scores(x, found, index.metric).square().sum(), query.double())
    actual = hessian(lambda x: index(x)[0].square().sum(), query)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-3)


def test_reconstruct_is_differentiable_in_the_codebook(device):
    index = four_corners(device).requires_grad_(True)
    index.reconstruct([1, 3, -1]).sum().backward()
    assert index.codebook.grad.flatten(1).tolist() == [[1, 1], [0, 2]]
