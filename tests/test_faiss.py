"""Indexes move to and from Faiss and find the same neighbours."""

import gc

import numpy as np
import pytest
import torch

import torchpq
from nn.helpers import decoded_rows
from torchpq.nn import HammingIndex, IVFPQIndex, PQIndex, ProductQuantizer

faiss = pytest.importorskip("faiss")
L2, IP = faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT
DIM, ROWS = 16, 1500
RNG = np.random.default_rng(0)
X, QUERIES = (RNG.standard_normal((n, DIM), dtype=np.float32) for n in (ROWS, 30))
IDS = RNG.permutation(10 * ROWS)[:ROWS] + 2**40


def trained(description, metric=L2):
    index = faiss.index_factory(DIM, description, metric)
    layer = index
    while hasattr(layer, "index"):
        for step in range(layer.chain.size() if hasattr(layer, "chain") else 0):
            transform = faiss.downcast_VectorTransform(layer.chain.at(step))
            if isinstance(transform, faiss.OPQMatrix):
                transform.niter, transform.niter_pq_0 = 2, 2  # Its defaults take seconds.
        layer = faiss.downcast_index(layer.index)
    index.train(X)
    return index


def by_true_cosine(module, scores, ids):
    """Faiss's results, ranked again once each is divided by the length of its reconstruction."""
    state = module.state_dict()
    length_of = dict(
        zip(state["ids"].tolist(), decoded_rows(state).norm(dim=1).tolist(), strict=True)
    )
    scores = scores / np.vectorize((length_of | {-1: 1.0}).get)(ids)
    order = np.argsort(-scores, 1)
    return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)


def assert_same_neighbours(module, index, device="cpu"):
    """Ids may differ only between ties, so each must have Faiss's score wherever it stands."""
    queries = QUERIES
    if isinstance(module, HammingIndex):
        queries = np.packbits(QUERIES > 0, axis=1)
    scores, ids = (x.cpu().numpy() for x in module.to(device)(torch.tensor(queries).to(device), 8))
    their_scores, their_ids = index.search(queries, ROWS)
    if getattr(module, "metric", None) == "cosine":
        their_scores, their_ids = by_true_cosine(module, their_scores, their_ids)
    np.testing.assert_allclose(scores, their_scores[:, :8], rtol=1e-4, atol=1e-4)
    places = (their_ids[:, None] == ids[..., None]).argmax(-1)
    np.testing.assert_array_equal(np.take_along_axis(their_ids, places, 1), ids)
    np.testing.assert_allclose(np.take_along_axis(their_scores, places, 1), scores, atol=1e-4)


@pytest.mark.parametrize("metric", [L2, IP], ids=["l2", "ip"])
@pytest.mark.parametrize(
    "description",
    [
        "PQ4np", "PQ8x3np", "IDMap,PQ4x10np", "OPQ4,PQ4x5np", "IDMap2,OPQ4,PQ4x4np",
        "IVF12,PQ4np", "IVF12,PQ8x6np", "IDMap,IVF12,PQ4x4np", "OPQ4,IVF12,PQ4x5np",
    ],
)  # fmt: skip
def test_from_faiss_and_back(description, metric, device):
    index = trained(description, metric)
    if "IDMap" in description or "IVF" in description:
        index.add_with_ids(X, IDS)
    else:
        index.add(X)
    if "IVF" in description:
        faiss.extract_index_ivf(index).nprobe = 3
    module = torchpq.from_faiss(faiss.deserialize_index(faiss.serialize_index(index)))
    assert (module.ntotal, getattr(module, "nprobe", 3)) == (ROWS, 3)
    assert_same_neighbours(module, index, device)
    assert_same_neighbours(module, torchpq.to_faiss(module), device)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
@pytest.mark.parametrize("nlist", [0, 12])
def test_to_faiss_and_back(nlist, metric, rotate):
    options = {"bits": 4, "metric": metric, "rotate": rotate}
    module = IVFPQIndex(DIM, nlist, 4, nprobe=5, **options) if nlist else PQIndex(DIM, 4, **options)
    module.fit(X).add(X, IDS)
    module.remove(IDS[::7])
    index = torchpq.to_faiss(module)
    gc.collect()  # The index must own its parts.
    assert index.ntotal == module.ntotal
    back = torchpq.from_faiss(faiss.deserialize_index(faiss.serialize_index(index)))
    assert (back.metric, back.rotate) == (metric, rotate)
    assert torch.equal(back.reconstruct(IDS[1::7]), module.reconstruct(IDS[1::7]))
    for ours in (module, back):
        assert_same_neighbours(ours, index)


def test_a_rotation_to_the_same_width_converts():
    module = PQIndex(DIM, 4, 4, rotate_to=DIM).fit(X)
    module.add(X)
    assert_same_neighbours(module, torchpq.to_faiss(module))


@pytest.mark.parametrize("description", ["PQ4x5np", "IVF12,PQ4x5np"])
def test_an_empty_index_converts_and_both_then_add_alike(description):
    module = torchpq.from_faiss(trained(description))
    index = torchpq.to_faiss(module)
    module.add(X)
    index.add(X)
    assert_same_neighbours(module, index)


@pytest.mark.parametrize("own_ids", [False, True])
def test_binary(own_ids):
    codes, index = np.packbits(X > 0, axis=1), faiss.IndexBinaryFlat(DIM)
    if own_ids:
        index = faiss.IndexBinaryIDMap(index)
        index.add_with_ids(codes, IDS)
    else:
        index.add(codes)
    module = torchpq.from_faiss(index)
    assert_same_neighbours(module, index)
    assert_same_neighbours(module, torchpq.to_faiss(module))


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("Flat", "IndexFlat"),
        ("IVF12,Flat", "IndexIVFFlat"),
        ("IVF12,PQ4x4fs", "IndexIVFPQFastScan"),
        ("PQ4x4np,RFlat", "IndexRefineFlat"),
        ("IVF12_HNSW8,PQ4x4np", "IndexHNSWFlat"),
        ("PCA16,PQ4x4np", "PCAMatrix"),
        ("OPQ4_8,PQ4x4np", "16 to 8"),
        ("L2norm,PQ4x4np", "NormalizationTransform"),
    ],
)
def test_other_faiss_indexes_are_refused_by_name(description, cause):
    is_wrong_class = cause in ("IndexFlat", "IndexIVFFlat", "IndexIVFPQFastScan", "IndexRefineFlat")
    with pytest.raises(TypeError if is_wrong_class else ValueError, match=cause):
        torchpq.from_faiss(trained(description))


def test_other_refusals():
    without_residuals = trained("IVF12,PQ4x4np")
    without_residuals.by_residual = False
    for convert, given, cause in [
        (torchpq.from_faiss, without_residuals, "by_residual"),
        (torchpq.from_faiss, faiss.IndexPQ(DIM, 4, 8), "not trained"),
        (torchpq.from_faiss, "index.faiss", "got str"),
        (torchpq.to_faiss, PQIndex(DIM, 4), "not fitted"),
        (torchpq.to_faiss, PQIndex(DIM, 4, refine=2), "refine=2"),
        (torchpq.to_faiss, PQIndex(DIM, 4, 4, rotate_to=8).fit(X), "rotate_to=8"),
        (torchpq.to_faiss, HammingIndex(DIM).fit(X), "centres"),
        (torchpq.to_faiss, ProductQuantizer(DIM, 4), "got ProductQuantizer"),
    ]:
        with pytest.raises(TypeError if cause.startswith("got") else ValueError, match=cause):
            convert(given)


def test_fields_stay_behind_with_a_warning():
    index = PQIndex(DIM, 4, 4, fields={"shop": torch.int64}).fit(X)
    index.add(X, fields={"shop": 3})
    with pytest.warns(UserWarning, match="shop stay behind"):
        back = torchpq.from_faiss(torchpq.to_faiss(index))
    assert back.fields == {}
    torch.testing.assert_close(back(QUERIES), index(QUERIES))
