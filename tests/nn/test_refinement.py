"""The vectors that an index refines by."""

import math

import pytest
import torch

import reference
from leaks import with_peak
from nn.helpers import (
    DIM,
    assert_same,
    assert_searches_right,
    filled,
    fitted,
    pair_scores,
    refining_rows,
    vectors,
)
from torchpq.nn import HammingIndex, IVFPQIndex, IVFSQIndex, PQIndex, SQIndex

REFINING = {
    "pq": lambda **options: PQIndex(DIM, 4, 4, **options),
    "ivfpq": lambda **options: IVFPQIndex(DIM, 4, 4, 4, metric="ip", **options),
    "sq": lambda **options: SQIndex(DIM, 4, **options),
    "ivfsq": lambda **options: IVFSQIndex(DIM, 4, 4, metric="cosine", **options),
    "hamming": lambda **options: HammingIndex(DIM, **options),
}
every_refining = pytest.mark.parametrize("make", REFINING.values(), ids=REFINING)
either_precision = pytest.mark.parametrize("bits", [16, 8])


@every_refining
@either_precision
def test_every_index_refines_in_either_precision(make, bits, device):
    x, queries = vectors(300, 1, device), vectors(5, 2, device)
    index = make(refine=3, refine_bits=bits).to(device).fit(x)
    ids = index.add(x)
    assert index.state_dict()["vectors"].nbytes == 300 * DIM * bits // 8
    scores, found = assert_searches_right(index, queries)
    assert_searches_right(index, queries, exclude=found[:, :3])
    metric, stored = getattr(index, "metric", "ip"), index.reconstruct(ids, refined=True)
    torch.testing.assert_close(scores, pair_scores(queries, stored[found], metric))
    x = torch.nn.functional.normalize(x) if metric == "cosine" else x
    torch.testing.assert_close(stored, x, rtol=0, atol=0.002 if bits == 16 else 0.03)
    assert not index.reconstruct([-1], refined=True).any()


@either_precision
@pytest.mark.parametrize(("scale", "shift"), [(1, 1000), (1, 5000), (1e-8, 0), (1e10, 1e11)])
def test_far_tiny_and_huge_data_refine_as_well_as_any(scale, shift, bits, device):
    def recall(x):
        base, queries = x[200:], x[:200]
        index = IVFPQIndex(32, 8, 8, 4, refine=40, refine_bits=bits).to(device).fit(base)
        index.add(base)
        truth = reference.knn(queries, base, 10)[1]
        return (index(queries)[1][..., None] == truth[:, None]).any(1).float().mean()

    x = torch.randn(2200, 32, device=device)
    assert recall(x * scale + shift) > recall(x) - 0.01 > 0.95


@either_precision
def test_rows_of_any_size_share_an_index_that_has_no_fit(bits, device):
    sizes = torch.tensor([0, 1e-35, 1e-8, 1, 1e5, 1e35], device=device)[:, None]
    index, x = SQIndex(DIM, refine=1, refine_bits=bits).to(device), vectors(6, 1, device) * sizes
    errors = (index.reconstruct(index.add(x), refined=True) - x).abs()
    assert not index.vector_center.any()
    assert (errors <= x.abs().amax(1, keepdim=True) * (2**-11 if bits == 16 else 2**-6)).all()


@pytest.mark.parametrize("kind", ["pq", "hamming"])
def test_bytes_and_centred_float16_are_kept_exactly(kind, device):
    for x in (torch.randint(256, (2000, DIM)).float(), torch.randn(2000, DIM).half()):
        index = REFINING[kind](refine=1).to(device).fit(x)
        stored = index.reconstruct(index.add(x), refined=True).cpu()
        torch.testing.assert_close(stored, x.float(), rtol=0, atol=2**-23)


@every_refining
def test_rows_that_are_all_equal(make, device):
    index, x = make(refine=2).to(device), vectors(1, 1, device).expand(20, -1)
    index.fit(x).add(x)
    assert refining_rows(index.state_dict()).isfinite().all()
    assert index(x[0], 3)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("exclude", [None, [0, 3]])
def test_scratch_follows_the_rows_and_not_the_request(exclude, device):
    index, queries = filled("ivf-rotate-refine", device), vectors(20, 2, device)
    index.nprobe, index.refine = index.nlist, 10**9
    assert_searches_right(filled("ivf-rotate-refine", device), queries)  # loads the kernels
    (scores, ids), peak = with_peak(lambda: index(queries, 5000, exclude=exclude), device)
    count = 300 - len(exclude or [])
    assert peak < 2**26
    assert (ids[:, :count] >= 0).all()
    assert (ids[:, count:] == -1).all()
    assert (scores[:, count:] == math.inf).all()


@pytest.mark.parametrize("kind", ["ivf-rotate-refine", "hamming-rotate-refine"])
def test_an_exclusion_that_bars_nothing_changes_no_bit(kind, device):
    index, queries = filled(kind, device), vectors(9, 2, device)
    assert_same(index(queries, exclude=[-1, 1]), index(queries))


@pytest.mark.parametrize("kind", ["flat", "hamming", "points-cosine"])
def test_without_refine_there_are_no_refined_vectors(kind):
    with pytest.raises(ValueError, match=r"refined=True needs .* refine >= 1"):
        fitted(kind).reconstruct([-1], refined=True)


@every_refining
def test_refine_bits_is_checked_and_fixed(make):
    with pytest.raises(ValueError, match="refine_bits must be 16 or 8, got 4"):
        make(refine=2, refine_bits=4)
    with pytest.raises(AttributeError, match="refine_bits is fixed"):
        make(refine=2).refine_bits = 8
    with pytest.raises(RuntimeError, match="refine_bits=8, but this module has refine_bits=16"):
        make(refine=2).load_state_dict(make(refine=2, refine_bits=8).state_dict())
