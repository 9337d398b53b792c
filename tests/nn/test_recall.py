"""Recall against Faiss's at the same settings."""

import pytest
import torch

import reference
from torchpq.nn import IVFPQIndex

faiss = pytest.importorskip("faiss")


def recall(ids, truth):
    return (torch.as_tensor(ids)[:, :, None] == truth[:, None]).any(1).float().mean().item()


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_vectors_of_unequal_length(metric):
    x = (torch.randn(6000, 16) + torch.randn(60, 16).repeat(100, 1)) * torch.rand(6000, 1).exp()
    base, queries = x[1000:], x[:1000]
    truth = reference.knn(queries, base, 10, metric)[1]
    peer_metric = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    gains = []
    for seed in range(4):  # one fit's recall varies by 0.01
        peer = faiss.index_factory(16, "IVF16,PQ8x6np", peer_metric)
        peer.cp.seed = seed
        peer.train(base.numpy())
        peer.add(base.numpy())
        index = IVFPQIndex(16, 16, 8, 6, metric=metric).fit(base, seed=seed)
        index.add(base)
        peer.nprobe = index.nprobe = 4
        expected = recall(peer.search(queries.numpy(), 10)[1], truth)
        gains.append(recall(index(queries)[1], truth) - expected)
    assert sum(gains) / len(gains) > -0.005


@pytest.mark.slow
def test_rotate_and_refine_on_sentence_embeddings():
    from examples.text import Encoder, docstrings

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
