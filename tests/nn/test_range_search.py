import math

import numpy as np
import pytest
import torch

from leaks import with_peak
from nn.helpers import (
    DIM,
    MAKERS,
    assert_ranges_right,
    assert_same,
    every_kind,
    filled,
    fitted,
    four_corners,
    labelled,
    main_kinds,
    pair_scores,
    thresholds_at,
    vectors,
)
from torchpq.nn import FlatIndex, HammingIndex

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RANKS = torch.tensor([0, 299, 31, 32, 33, 5, 100, 250, 60])


def calls_of(index, method, monkeypatch):
    """The number of queries in each call of a method from now on."""
    sizes, own = [], getattr(type(index), method)

    def counted(self, queries, *others):
        sizes.append(len(queries))
        return own(self, queries, *others)

    monkeypatch.setattr(type(index), method, counted)
    return sizes


@every_kind
def test_results_are_all_rows_within_the_threshold(kind, device, monkeypatch):
    index, queries = filled(kind, device), vectors(9, 2, device)
    thresholds, counts = (
        thresholds_at(index, queries, RANKS),
        calls_of(index, "_count", monkeypatch),
    )
    assert_ranges_right(index, queries, thresholds, nprobe=64)
    assert 0 < counts[0] < 9, "only the queries that find many are counted"
    assert_ranges_right(index, queries, thresholds[6].item())
    for limit in (0, 1, 32, 33, 70, 10**12):
        assert_ranges_right(index, queries, thresholds, limit=limit)


@every_kind
def test_a_count_foretells_the_search(kind, device, monkeypatch):
    index, query = filled(kind, device), vectors(1, 2, device)
    scans = calls_of(index, "_scan", monkeypatch)
    assert len(index.range_search(query, thresholds_at(index, query, 200), nprobe=64)[2]) >= 200
    assert scans == [1, 1]


def test_a_count_that_is_too_low_loses_nothing(device, monkeypatch):
    index, queries = filled("scalar", device), vectors(9, 2, device)
    monkeypatch.setattr(type(index), "_count", lambda self, x, *_: x.new_zeros(len(x)).long())
    assert_ranges_right(index, queries, thresholds_at(index, queries, RANKS))


@pytest.mark.parametrize("refine", [0, 2])
def test_four_corners(refine, device):
    queries = torch.tensor([[1.0, 2], [100, 100], [10, 10]], device=device)
    found = four_corners(device, refine=refine).range_search(queries, 85)
    assert [x.tolist() for x in found] == [[0, 3, 3, 4], [5, 65, 85, 0], [0, 1, 2, 3]]
    found = four_corners(device, metric="ip", refine=refine).range_search(queries[0], 20)
    assert [x.tolist() for x in found] == [[0, 2], [30, 20], [3, 1]]


def test_binary_codes_and_a_fractional_threshold(device):
    index, codes = HammingIndex(8).to(device), torch.tensor([[7], [0], [3], [1]], device=device)
    index.add(codes.byte())
    found = index.range_search(codes[1].byte(), 2.5)
    assert [x.tolist() for x in found] == [[0, 3], [0, 1, 2], [1, 3, 2]]


@main_kinds
def test_a_returned_score_is_within_its_own_threshold(kind, device):
    index, queries = filled(kind, device), vectors(9, 2, device)
    offsets, scores, _ = index.range_search(queries, thresholds_at(index, queries, 150))
    again = index.range_search(queries, scores[offsets[1:] - 1])
    assert_same(again[:2], (offsets, scores))


@main_kinds
def test_shapes_and_special_values(kind, device):
    index, queries = labelled(kind, device), vectors(6, 2, device)
    thresholds, shops = thresholds_at(index, queries[:3], 200), torch.tensor([[1], [2]])
    where = {"shop !=": shops.expand(2, 3).flatten()}
    expected = assert_ranges_right(index, queries, thresholds.repeat(2), where=where)
    for given in (thresholds, thresholds.tolist(), thresholds.cpu().double().numpy()):
        found = index.range_search(
            queries.view(2, 3, DIM).tolist(), given, where={"shop !=": shops}
        )
        assert_same(found, expected)
    assert assert_ranges_right(index, queries[:0], 1)[0].tolist() == [0]
    assert assert_ranges_right(fitted(kind, device), queries, 1)[0].tolist() == [0] * 7
    sizes = index.range_search(queries[:3], [math.inf, -1e300, math.nan], nprobe=64)[0].diff()
    assert sizes.tolist() == ([0, 300, 0] if kind == "ivf-ip" else [300, 0, 0])
    if kind != "hamming":
        assert index.range_search(queries[0] * math.nan, thresholds[0])[0].tolist() == [0, 0]


def test_a_filter_probes_no_further_lists(device):
    index, query = filled("ivf", device), vectors(1, 2, device)
    probed = index.range_search(query, math.inf)[2]
    others = torch.arange(900, device=device).index_fill(0, probed, -1)
    assert index.range_search(query, math.inf, others)[0].tolist() == [0, 0]
    assert len(index.range_search(query, math.inf, others, nprobe=8)[2]) == 300 - len(probed) > 0


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "hamming"])
def test_scores_are_differentiable(kind, device):
    index, queries = filled(kind, device).requires_grad_(), vectors(9, 2, device).requires_grad_()
    offsets, scores, ids = index.range_search(queries, thresholds_at(index, queries.detach(), 40))
    found = index.reconstruct(ids, index.refine > 0)[:, None]
    asked = queries.repeat_interleave(offsets.diff(), 0)
    again = pair_scores(asked, found, getattr(index, "metric", "ip"))
    leaves = [queries, *([] if index.refine else index.parameters())]
    gradients = (torch.autograd.grad(it.square().mean(), leaves) for it in (scores, again))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@every_kind
def test_a_saved_script_searches_a_range(kind, device, tmp_path):
    index, queries = labelled(kind, device), vectors(9, 2, device)
    torch.jit.script(index).save(tmp_path / "index.pt")
    script, thresholds = (
        torch.jit.load(str(tmp_path / "index.pt")),
        thresholds_at(index, queries, RANKS),
    )
    chosen = {"where": {"shop !=": torch.arange(9)}, "exclude": RANKS, "nprobe": 5, "limit": 90}
    for threshold, options in ((thresholds, chosen), (thresholds[6].item(), {}), (4, {})):
        expected = index.range_search(queries, threshold, **options)
        assert_same(script.range_search(queries, threshold, **options), expected)


def test_a_compiled_function_runs_it_eagerly(device):
    index, queries = filled("ivf", device), vectors(9, 2, device)
    search = lambda x: index.range_search(x * 2, 60.0)  # noqa: E731
    assert_same(torch.compile(search, backend="eager")(queries), search(queries))


def test_memory_follows_the_result(device):
    index = FlatIndex(2).to(device)
    index.add(torch.rand(50_000, 2))
    queries, thresholds = torch.rand(2000, 2, device=device), torch.full([2000], 1e-4)
    thresholds[7] = 2  # finds every row
    usual = with_peak(lambda: index(queries, 32), device)[1]
    (offsets, _, _), peak = with_peak(lambda: index.range_search(queries, thresholds), device)
    assert offsets.diff().topk(2).values[0] == 50_000
    assert peak < 2 * usual + 100 * offsets[-1]  # a slot for each query and row would be 2 GB


@pytest.mark.parametrize("is_even", [True, False])
def test_a_result_that_cannot_fit_is_refused_early(is_even, device, monkeypatch):
    index = FlatIndex(1).to(device)
    index.add(torch.rand(2**17, 1))
    queries, thresholds = torch.rand(2**22, 1, device=device), torch.ones(2**22)
    if not is_even:  # no sample foretells it
        thresholds[2**16 :] = -1
    # So that the counts need not go on until they fill this machine.
    monkeypatch.setattr("torchpq._arguments.total_memory", lambda device: 2**30)
    counts, scans = (calls_of(index, name, monkeypatch) for name in ("_count", "_scan"))
    with pytest.raises(torch.OutOfMemoryError, match=r"finds \d+ rows or more .* pass limit"):
        index.range_search(queries, thresholds)
    assert (len(counts), len(scans)) == ((1, 0) if is_even else (2, 1))
    assert sum(counts) < len(queries) / 100
    assert len(index.range_search(queries[:600], 1, limit=50)[2]) == 30_000


def test_a_script_refuses_a_result_that_cannot_fit(device):
    index = FlatIndex(1).to(device)
    index.add(torch.rand(2**21, 1))
    queries = torch.zeros(1, 1, device=device).expand(2**24, 1)  # beyond any address space
    with pytest.raises(RuntimeError, match="too many results: pass limit"):
        torch.jit.script(index).range_search(queries, 1)


def test_many_queries_come_in_chunks(device, monkeypatch):
    index, queries = four_corners(device), torch.zeros(200_000, 2, device=device)
    thresholds, scans = torch.arange(200_000) % 3 * 100, calls_of(index, "_scan", monkeypatch)
    offsets, _, ids = index.range_search(queries, thresholds, exclude=thresholds[:, None] // 100)
    assert len(scans) == 4
    assert offsets.diff().tolist() == ([0, 2, 3] * 66_667)[:200_000]
    assert ids.tolist() == [0, 2, 0, 1, 3] * 66_666 + [0, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": [1, 2]}, ValueError, r"threshold must .* queries \[3, 12\], got \[2\]"),
        ({"threshold": None}, TypeError, "threshold must be .* real numbers"),
        ({"threshold": torch.tensor(1j)}, TypeError, "threshold must be a real number"),
        ({"limit": -1}, ValueError, "limit must be at least 0"),
        ({"limit": 1.5}, TypeError, "limit must be an integer"),
        ({"queries": np.zeros((3, 5))}, ValueError, r"queries must have shape \[..., 12\]"),
    ],
)
def test_a_bad_argument_is_named(options, error, message, device):
    arguments = {"queries": vectors(3, 2, device), "threshold": 1} | options
    with pytest.raises(error, match=message):
        filled("ivf", device).range_search(**arguments)


def test_it_needs_a_fit():
    with pytest.raises(RuntimeError, match="not fitted"):
        MAKERS["ivf"]().range_search(vectors(3, 2), 1)
