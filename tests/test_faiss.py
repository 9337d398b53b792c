"""Indexes move to and from Faiss and find the same neighbours."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchpq
from faiss_indexes import DIM, IDS, IP, L2, QUERIES, ROWS, X, faiss, trained
from manual import ROOT
from nn.helpers import decoded_rows
from torchpq.nn import (
    FlatIndex,
    HammingIndex,
    IVFFlatIndex,
    IVFPQIndex,
    IVFSQIndex,
    PQIndex,
    ProductQuantizer,
    SQIndex,
)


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


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        (FlatIndex, (), {}),
        (FlatIndex, (), {"dtype": torch.float16}),
        (FlatIndex, (), {"dtype": torch.bfloat16}),
        (IVFFlatIndex, (12,), {"nprobe": 3}),
        (IVFFlatIndex, (12,), {"nprobe": 3, "dtype": torch.float16}),
        (IVFFlatIndex, (12,), {"nprobe": 3, "dtype": torch.bfloat16}),
        (PQIndex, (4, 4), {"rotate_to": 8}),
        (PQIndex, (4, 4), {"rotate_to": DIM}),
        (IVFPQIndex, (12, 5, 4), {"nprobe": 3, "rotate_to": 20}),
        (PQIndex, (4, 4), {"refine": 400, "refine_bits": 8}),
        (IVFPQIndex, (12, 4, 4), {"nprobe": 3, "refine": 400, "rotate_to": 8}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_whole_vectors_other_widths_and_refinement_go_to_faiss(kind, arguments, options, metric):
    module = kind(DIM, *arguments, metric=metric, **options).fit(X[:200])
    module.add(X, IDS)
    module.remove(IDS[::7])
    index = torchpq.to_faiss(module)
    gc.collect(1)  # The index must own its parts.
    queries = torch.from_numpy(QUERIES)
    if options.get("dtype") == torch.bfloat16:  # SQbf16 rounds them on some CPUs
        queries = queries.bfloat16().float()
    scores, ids = module(queries, 8)
    their_scores, their_ids = map(torch.from_numpy, index.search(queries.numpy(), 8))
    if metric != "cosine" or module.refine > 0:  # or else Faiss does not divide by the lengths
        assert torch.equal(their_ids, ids) or kind is PQIndex  # whose few codes tie
        if module._width < DIM and metric == "l2" and module.refine == 0:
            scores, their_scores = scores.diff(), their_scores.diff()
        torch.testing.assert_close(their_scores, scores, rtol=1e-4, atol=1e-4)

    back = torchpq.from_faiss(faiss.deserialize_index(faiss.serialize_index(index)))
    assert (type(back), back.metric, back.refine) == (kind, metric, module.refine)
    assert getattr(back, "dtype", None) == getattr(module, "dtype", None)
    torch.testing.assert_close(back.reconstruct(ids), module.reconstruct(ids))
    torch.testing.assert_close(back(QUERIES)[0], module(QUERIES)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("description", ["PQ4x5np", "IVF12,PQ4x5np", "SQfp16", "IVF12,Flat"])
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
    ("make", "error", "cause"),
    [
        (lambda: PQIndex(DIM, 4), ValueError, "not fitted"),
        (lambda: IVFFlatIndex(DIM, 4), ValueError, "not fitted"),
        (lambda: HammingIndex(DIM).fit(X), ValueError, "centres"),
        (lambda: HammingIndex(DIM, refine=2), ValueError, "refine=2"),
        (lambda: SQIndex(DIM), TypeError, "got SQIndex, whose scale for each vector"),
        (lambda: IVFSQIndex(DIM, 4), TypeError, "got IVFSQIndex, whose scale for each vector"),
        (lambda: ProductQuantizer(DIM, 4), TypeError, "got ProductQuantizer"),
    ],
)
def test_modules_without_an_equivalent_are_refused_by_name(make, error, cause):
    with pytest.raises(error, match=cause):
        torchpq.to_faiss(make())


def test_the_index_may_be_passed_by_either_name():
    index = faiss.IndexFlatL2(DIM)
    index.add(X)
    assert torchpq.from_faiss(index=index).ntotal == ROWS
    assert torchpq.from_faiss(index_or_path=index).ntotal == ROWS
    with pytest.raises(TypeError, match="not both"):
        torchpq.from_faiss(index, index=index)
    with pytest.raises(TypeError, match="a Faiss index or a path, got ndarray"):
        torchpq.from_faiss(X)


def test_the_exchange_works_after_faiss_was_patched_for_tensors():
    script = """
import faiss, faiss.contrib.torch_utils, torch, torchpq
x = torch.randn(200, 8)
for description in ("IVF4_HNSW4,PQ4x4np,RFlat", "PCA4,IVF4,SQ8", "IVF4,PQ4x4fsr", "IVF4,Flat"):
    index = faiss.index_factory(8, description)
    index.train(x)
    index.add(x)
    module = torchpq.from_faiss(index)
    assert torch.equal(torchpq.to_faiss(module).search(x[:9], 1)[1], module(x[:9], 1)[1])
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_fields_stay_behind_with_a_warning():
    index = PQIndex(DIM, 4, 4, fields={"shop": torch.int64}).fit(X)
    index.add(X, fields={"shop": 3})
    with pytest.warns(UserWarning, match="shop stay behind"):
        back = torchpq.from_faiss(torchpq.to_faiss(index))
    assert back.fields == {}
    torch.testing.assert_close(back(QUERIES), index(QUERIES))
