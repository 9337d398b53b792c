"""Rotations into fewer or more dimensions."""

import math

import pytest
import torch

import reference
from nn.helpers import DIM, assert_same, assert_searches_right, pair_scores, vectors
from torchpq.nn import IVFPQIndex, PQIndex, from_state_dict


def made(nlist, m, **options):
    return (
        IVFPQIndex(DIM, nlist, m, 4, nprobe=3, **options)
        if nlist
        else PQIndex(DIM, m, 4, **options)
    )


def error_of(index, x):
    return (index.reconstruct(index.fit(x).add(x)) - x).square().sum(1).mean()


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
@pytest.mark.parametrize(("nlist", "m", "width"), [(0, 1, 1), (6, 5, 10), (6, 5, 15), (0, 16, 32)])
def test_scores_and_gradients_are_those_of_the_reconstruction(nlist, m, width, metric, device):
    x, queries = vectors(300, 1, device), vectors(6, 2, device).requires_grad_()
    index = made(nlist, m, metric=metric, rotate_to=width).to(device).fit(x).requires_grad_()
    index.add(x)
    assert (index.rotation.shape, index.codebook.shape) == ((width, DIM), (m, 16, width // m))
    optimizer, leaves = torch.optim.Adam(index.parameters(), 0.02), (queries, index.codebook)
    for _ in range(2):  # a step must not take a padded codeword out of the rotation's range
        scores, ids = index(queries)
        again = pair_scores(queries, index.reconstruct(ids), metric)
        torch.testing.assert_close(
            (scores, torch.autograd.grad(scores.sum(), leaves, retain_graph=True)),
            (again, torch.autograd.grad(again.sum(), leaves)),
            rtol=1e-4,
            atol=1e-4,
        )
        scores.sum().backward()
        optimizer.step()
    torch.testing.assert_close(from_state_dict(index.state_dict())(queries), index(queries))


@pytest.mark.parametrize("refine", [0, 3])
@pytest.mark.parametrize("width", [8, 16])
def test_results_are_the_true_top_k(width, refine, device):
    x, queries = vectors(300, 1, device), vectors(6, 2, device)
    index = made(6, 4, rotate_to=width, refine=refine).to(device).fit(x)
    index.add(x)
    assert_searches_right(index, queries, 400, exclude=assert_searches_right(index, queries)[1])


@pytest.mark.parametrize("shift", [0, 300])
@pytest.mark.parametrize("nlist", [0, 4])
def test_a_narrow_rotation_keeps_the_principal_axes_and_the_mean(nlist, shift, device):
    x = (torch.randn(1000, 3) @ torch.randn(3, DIM) + shift * torch.randn(DIM)).to(device)
    index = made(nlist, 4, rotate_to=4).to(device)
    assert error_of(index, x) < 0.03 * x.var(0).sum()
    torch.testing.assert_close(x @ index.rotation.T @ index.rotation, x, rtol=0, atol=0.005)
    scores, ids = index(x[:20])  # far from the origin, |q|^2 - |Rq|^2 would be all rounding
    expected = pair_scores(x[:20], index.reconstruct(ids), "l2")
    torch.testing.assert_close(scores, expected, rtol=0.01, atol=0.003)


def test_padding_is_spread_evenly_and_costs_no_accuracy(device):
    x = vectors(2000, 1, device)
    padded = made(0, 5, rotate_to=15).to(device)
    errors = [error_of(index.to(device), x) for index in (made(0, 6), padded, made(0, 4))]
    assert errors == sorted(errors)
    assert sorted(padded.rotation.any(1).view(5, 3).sum(1).tolist()) == [2, 2, 2, 3, 3]
    torch.testing.assert_close(padded.rotation.T @ padded.rotation, torch.eye(DIM, device=device))


def test_a_narrow_first_stage_with_refinement_finds_the_neighbours(device):
    x = (vectors(2100, 1) * 0.6 ** torch.arange(DIM) @ torch.linalg.qr(vectors(DIM, 3)).Q).to(
        device
    )
    index = PQIndex(DIM, 6, rotate_to=6, refine=4).to(device).fit(x[100:])
    index.add(x[100:])
    assert (index(x[:100])[1] == reference.knn(x[:100], x[100:], 10)[1]).float().mean() > 0.97


def test_rotate_is_rotate_to_the_same_width(device):
    x = vectors(300, 1, device)
    options = {"rotate": True}, {"rotate_to": DIM}, {"rotate": True, "rotate_to": DIM}
    first, *others = (made(6, 4, **each).to(device).fit(x)._learned() for each in options)
    assert_same(others, [first, first])


def test_empty_slots_stay_empty_for_a_query_that_is_not_finite(device):
    index, queries = made(0, 4, rotate_to=8).to(device).fit(vectors(50, 1)), vectors(2, 2, device)
    index.add(vectors(2, 1))
    queries[0, 0] = math.nan
    scores, ids = index(queries, 3)
    assert (ids < 0).tolist() == (scores == math.inf).tolist() == [[1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "m must divide dim=12, got 5; .* or pass rotate_to=15"),
        ({"rotate_to": 8}, ValueError, "m must divide rotate_to=8, got 5; .* rotate_to=10"),
        ({"rotate_to": 0}, ValueError, "rotate_to must be at least 1, got 0"),
        ({"rotate_to": True}, TypeError, "rotate_to must be an integer"),
    ],
)
def test_a_bad_width_is_named(options, error, message):
    with pytest.raises(error, match=message):
        made(4, 5, **options)
