"""Recall against Faiss's at the same settings."""

import pytest
import torch
from torch.nn.functional import normalize

import reference
import vectors
from torchpq import knn
from torchpq.nn import IVFPQIndex
from vectors import recall

METRICS = ["l2", "ip", "cosine"]


def gains_over_faiss(x, metric, nlist, m, bits, nprobe, device, seeds=6):
    """For each seed, as one fit's recall varies by 0.01. Faiss's cosine is of unit rows by ip."""
    faiss = pytest.importorskip("faiss")
    queries, base = x[:500], x[500:]
    peer_x = normalize(x) if metric == "cosine" else x
    truth = knn(peer_x[:500], peer_x[500:], 10, "l2" if metric == "l2" else "ip")[1]
    peer_metric = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    gains = []
    for seed in range(seeds):
        peer = faiss.index_factory(x.size(1), f"IVF{nlist},PQ{m}x{bits}np", peer_metric)
        peer.cp.seed = peer.pq.cp.seed = seed
        peer.train(peer_x[500:].numpy())
        peer.add(peer_x[500:].numpy())
        index = IVFPQIndex(x.size(1), nlist, m, bits, metric=metric).to(device).fit(base, seed=seed)
        index.add(base)
        peer.nprobe = index.nprobe = nprobe
        expected = recall(peer.search(peer_x[:500].numpy(), 10)[1], truth)
        gains.append(recall(index(queries.to(device))[1], truth) - expected)
    return torch.tensor(gains)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("kind", "m"),
    [
        ("gaussian", 8),
        ("unequal_lengths", 8),
        ("sift", 32),
        ("text", 96),
    ],
)
def test_kinds_of_data(kind, m, metric, device):
    x = getattr(vectors, kind)()[:5500]
    assert gains_over_faiss(x, metric, 16, m, 4, 4, device).mean() > -0.005


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_bounded_coordinates(metric, device):
    """These are sines, which a product code serves best if centroids take little away."""
    datasets = pytest.importorskip("faiss.contrib.datasets")
    x = torch.from_numpy(datasets.SyntheticDataset(32, 0, 10_500, 0).get_database())
    assert gains_over_faiss(x, metric, 64, 8, 4, 16, device).mean() > -0.005


def test_long_vectors_are_coded_for_the_inner_product(device):
    """They win the searches, so a length of centroids that suits the others loses recall."""
    x = vectors.unequal_lengths()
    assert gains_over_faiss(x, "ip", 64, 8, 4, 8, device, seeds=1) > 0.15


def test_an_outlier_does_not_set_the_length_of_centroids(device):
    x = vectors.gaussian()
    lengths = []
    for x[7, 3] in (0.0, -9999.0):
        index = IVFPQIndex(32, 16, 8, 4, metric="ip").to(device).fit(x[:4000])
        lengths.append(index.centroids.norm(dim=1))
    torch.testing.assert_close(lengths[1], lengths[1][:1].expand(16))
    assert 0.5 < lengths[1][0] / lengths[0][0] < 2


@pytest.mark.slow
def test_rotate_and_refine_on_sentence_embeddings():
    from examples.text import Encoder, docstrings

    faiss = pytest.importorskip("faiss")
    embeddings = Encoder()([summary for summary, _ in docstrings(5000)]).cpu()
    base, queries = embeddings[800:], embeddings[:800]
    truth = reference.knn(queries, base, 10, "ip")[1]  # unit vectors: the same as by l2
    peer = faiss.index_factory(384, "OPQ16,IVF32,PQ16np,Refine(SQfp16)")
    peer.train(base.numpy())
    peer.add(base.numpy())
    faiss.extract_index_ivf(peer).nprobe, peer.k_factor = 8, 4
    for refine, peer_part in ((0, peer.base_index), (4, peer)):
        index = IVFPQIndex(384, 32, 16, nprobe=8, rotate=True, refine=refine).fit(base)
        index.add(base)
        own = recall(index(queries)[1], truth)
        expected = recall(peer_part.search(queries.numpy(), 10)[1], truth)
        print(f"{len(base)} vectors, refine={refine}: torchpq {own:.3f}, Faiss {expected:.3f}")
        assert own > expected - 0.01
