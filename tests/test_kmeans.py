import numpy as np
import pytest
import torch

import reference
from torchpq import kmeans


def error(x, centroids, labels):
    return (x - centroids[labels]).square().sum(-1).mean().item()


def test_labels_name_the_nearest_centroid_and_centroids_settle_on_means(device):
    x = torch.randn(300, 5, device=device)
    centroids, labels = kmeans(x, 7, iterations=60)
    assert (centroids.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert torch.equal(labels, reference.knn(x, centroids, 1)[1][:, 0])
    means = torch.stack([x[labels == label].mean(0) for label in range(7)])
    torch.testing.assert_close(centroids, means)


@pytest.mark.parametrize("seed", range(3))
def test_distant_blobs_are_all_found(device, seed):
    x = (100 * torch.eye(8).repeat(50, 1) + 0.3 * torch.randn(400, 8)).to(device)
    assert error(x, *kmeans(x, 8, seed=seed)) < 1


def test_error_is_no_worse_than_faiss():
    faiss = pytest.importorskip("faiss")
    x = torch.randn(8000, 8) + 3 * torch.randn(40, 8).repeat(200, 1)
    peer = faiss.Kmeans(8, 128, niter=20)
    peer.train(x.numpy())
    assert error(x, *kmeans(x, 128, iterations=20)) < 1.01 * peer.assign(x.numpy())[0].mean()


@pytest.mark.parametrize("weighted", [False, True])
def test_a_batch_is_its_problems_one_by_one(device, weighted):
    x = torch.randn(2, 3, 100, 4, device=device)
    weights = torch.rand(2, 3, 100, device=device) if weighted else None
    centroids, labels = kmeans(x, 5, weights=weights)
    assert (centroids.shape, labels.shape) == ((2, 3, 5, 4), (2, 3, 100))
    alone = kmeans(x[1, 2], 5, weights=weights[1, 2] if weighted else None)
    torch.testing.assert_close((centroids[1, 2], labels[1, 2]), alone)


def test_weights_pull_the_mean(device):
    x = torch.tensor([[0.0], [4], [1000]], device=device)
    for scale in (1, 1e-60, 1e60):
        weights = torch.tensor([1, 3, 0], dtype=torch.float64) * scale
        torch.testing.assert_close(kmeans(x, 1, weights=weights)[0].item(), 3.0)
    assert sorted(kmeans(x, 2, weights=[1, 3, 0])[0].flatten().tolist()) == pytest.approx([0, 4])


def test_the_seed_alone_decides_the_bits(device, set_threads):
    x = torch.randn(20_000, 16, device=device).round()  # duplicates, so clusters are revived too
    x[::2] = 0
    before = torch.get_rng_state()
    first = kmeans(x, 32, iterations=4, seed=5)
    assert torch.equal(torch.get_rng_state(), before)
    set_threads(torch.get_num_threads() % 2 + 1)
    with torch.autocast(device, torch.bfloat16):
        again = kmeans(x, 32, iterations=4, seed=5)
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert not torch.equal(kmeans(x, 32, iterations=4, seed=6)[0], first[0])


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_in_training(device, seed):
    x = torch.zeros(100, 1, device=device)
    x[37] = 10
    assert sorted(kmeans(x, 2, seed=seed)[0].flatten().tolist()) == [0, 10]
    centroids, labels = kmeans(x, 3, seed=seed)
    assert centroids.isfinite().all()
    assert torch.equal(centroids[labels], x)


def test_every_distinct_row_gets_a_centroid(device):
    x = torch.randn(64, 3, device=device).repeat(20, 1)
    assert error(x, *kmeans(x, 64)) < 1e-10


def test_more_rows_than_a_grid_holds(device):
    x = (torch.arange(8_388_481, device=device) % 2 * 10.0)[:, None]
    centroids, labels = kmeans(x, 2, iterations=2)
    assert torch.equal(centroids[labels], x)


def test_input_as_users_bring_it(device):
    x = torch.randint(0, 200, (80, 6), device=device)
    expected = kmeans(x.float(), 4)
    for variant in (x, x.byte(), x.double(), x.half(), x.float().T.contiguous().T):
        torch.testing.assert_close(kmeans(variant, 4), expected)
    torch.testing.assert_close(kmeans(x.cpu().numpy(), 4), expected, check_device=False)
    assert not kmeans(x.float().requires_grad_(), 4)[0].requires_grad
    assert kmeans(x.expand(0, -1, -1), 4)[0].shape == (0, 4, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 11}, "11 centroids need at least 11 rows, but x has 10"),
        ({"k": 0}, "k must be at least 1"),
        ({"iterations": -1}, "iterations must be at least 0"),
        ({"x": torch.zeros(10)}, r"\[..., N, D\]"),
        ({"x": np.where(np.arange(10)[:, None] >= 7, np.nan, 0)}, "row 7 of x is not finite"),
        ({"weights": torch.ones(9)}, r"weights must have shape \[10\]"),
        ({"weights": -torch.ones(10)}, "at least 0"),
        ({"weights": torch.zeros(10)}, "not all 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        kmeans(**{"x": torch.randn(10, 2), "k": 2} | arguments)
