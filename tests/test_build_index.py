"""``build_index`` keeps its promise on queries that it has not seen."""

import re

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import vectors
from torchpq import build_index, knn, nn
from torchpq._build_index import costs

METRICS = ["l2", "ip", "cosine"]


@pytest.fixture
def lists_pay(monkeypatch):
    """A GPU scans a few thousand rows faster than it is called. The CPU's prices lead to lists."""
    monkeypatch.setitem(costs.PRICES, "cuda", costs.PRICES["cpu"])


def recall_of(index, base, queries):
    """A row that ties with the k-th true neighbour counts. Ids must be rows."""
    k, device = min(index.k, len(base)), index.state_dict()["ids"].device
    found = index(queries.to(device))[1].cpu()[:, :k]
    if index.metric == "cosine":
        base, queries = normalize(base), normalize(queries)
    truth = knn(queries, base, k, "l2" if index.metric == "l2" else "ip")[1]

    def losses(rows):
        a, b = queries[:, None].double(), base[rows].double()
        return ((a - b).square() if index.metric == "l2" else -a * b).sum(-1)

    return ((losses(found) <= losses(truth).amax(1, True)) & (found >= 0)).float().mean().item()


def bytes_of(index):
    state = index.state_dict()
    names = {"points", "codes", "scales", "vectors", "vector_scales"} & state.keys()
    return sum(state[name].nbytes for name in names) / index.ntotal


def same(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def split(x, rows, queries=2000):
    return x[queries : queries + rows], x[:queries]


def clusters(count, dim=32):
    """Few true dimensions, so that a few lists hold most neighbours."""
    return torch.randn(count, 6) @ torch.randn(6, dim) + 0.05 * torch.randn(count, dim)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("rows", [50, 400, 5000])
@pytest.mark.parametrize("kind", ["gaussian", "sift", pytest.param("text", marks=vectors.SLOW)])
def test_recall_on_unseen_queries(kind, rows, metric, device):
    base, queries = split(getattr(vectors, kind)(), rows, 800)
    for recall in (0.9, 0.99):
        index = build_index(base.to(device), metric, recall=recall)
        assert (index.ntotal, index.metric, index.k) == (len(base), metric, 10)
        assert recall_of(index, base, queries) >= recall - 0.01


@pytest.mark.parametrize(("metric", "recall"), [("l2", 0.95), ("ip", 0.8), ("cosine", 0.99)])
def test_sift_gets_lists(metric, recall, device, lists_pay):
    base, queries = split(vectors.sift(), 30_000)
    index = build_index(base, metric, recall=recall, device=device)
    assert index.nprobe < index.nlist / 2
    assert recall - 0.01 <= recall_of(index, base, queries) < recall + 0.25 * (1 - recall) + 0.005


def test_noise_is_scanned_nearly_whole_at_a_high_recall(device):
    base, queries = split(torch.randn(22_000, 128), 20_000)
    index = build_index(base, recall=0.95, device=device)
    assert isinstance(index, nn.SQIndex | nn.FlatIndex) or index.nprobe > 0.75 * index.nlist
    assert recall_of(index, base, queries) >= 0.94


def test_sample_rows_do_not_draw_centroids_to_themselves(device, lists_pay):
    """In wide noise, a centroid is little more than the sum of the rows that it learned from."""
    base, queries = split(torch.randn(8000, 256), 6000)
    index = build_index(base, recall=0.4, device=device)
    assert index.nprobe < index.nlist
    assert recall_of(index, base, queries) >= 0.39


@pytest.mark.parametrize("k", [1, 200])
def test_other_k(k, device, lists_pay):
    base, queries = split(clusters(23_000), 20_000, 3000 if k == 1 else 300)
    index = build_index(base, k=k, recall=0.9, device=device)
    assert index.k == k and index.nprobe < index.nlist
    assert recall_of(index, base, queries) >= 0.89


def test_nprobe_is_the_least_for_the_given_queries(device, lists_pay):
    base, queries = split(clusters(24_000), 20_000, 4000)
    queries = queries + 2 * torch.randn_like(queries)  # unlike the rows
    index = build_index(base, queries=queries.numpy(), device=device)
    assert recall_of(index, base, queries) >= 0.95
    index.nprobe -= 1
    assert recall_of(index, base, queries) < 0.95


def test_few_queries_get_a_margin(device, lists_pay):
    base, queries = split(clusters(12_000), 10_000)
    for few in queries[:60].split(15):
        index = build_index(base, recall=0.8, queries=few, device=device)
        assert recall_of(index, base, queries) >= 0.79


def test_what_codes_cannot_resolve_is_refined(device, lists_pay):
    """Groups of 20 rows lie closer together than 8 bits, or float16 so far out, can tell."""
    x = clusters(1100, 64).repeat(20, 1) + 0.004 * torch.randn(22_000, 64) + 100
    base, queries = split(x[torch.randperm(len(x))], 20_000)
    index = build_index(base, device=device, bytes_per_vector=255)
    assert index.refine > 1
    assert recall_of(index, base, queries) >= 0.94


def test_a_row_may_not_find_its_copies(device, lists_pay):
    distinct, queries = split(clusters(6000), 4000)
    base = torch.cat([distinct.repeat(8, 1), torch.zeros(3000, 32)])
    index = build_index(base, device=device)
    assert index.nprobe < index.nlist
    assert recall_of(index, base, queries) >= 0.94


def test_ties_count(device):
    """Codes break ties as they like, so by ids they would reach no high recall."""
    base, queries = split(torch.randint(2, (5000, 24)).float(), 3000)
    index = build_index(base, recall=0.98, bytes_per_vector=28, device=device)
    assert recall_of(index, base, queries) >= 0.97


@pytest.mark.parametrize("limit", [None, 20])
@pytest.mark.parametrize("metric", METRICS)
def test_degenerate_data(metric, limit, device):
    queries = torch.randn(5, 16)
    for base in (torch.randn(1, 16), torch.randn(7, 16), torch.ones(300, 16), torch.zeros(40, 16)):
        index = build_index(base, metric, bytes_per_vector=limit, device=device)
        assert index(queries.to(device))[1].shape == (5, 10)
        assert recall_of(index, base, queries) == 1


def test_a_recall_of_one_is_exact(device):
    base, queries = split(clusters(6000), 4000)
    index = build_index(base, recall=1, device=device)
    assert torch.equal(
        index(queries.to(device))[1], knn(queries.to(device), base.to(device), 10)[1]
    )


def test_values_beyond_float16(device):
    base, queries = split(clusters(5000) * 1e6, 3000)
    assert recall_of(build_index(base, recall=0.998, device=device), base, queries) >= 0.988


@pytest.mark.parametrize(
    ("rows", "limit", "recall"),
    [(50, 20, 0.7), (6000, 7, 0.3), (6000, 19, 0.7), (6000, 25, 0.88), (6000, 34, 0.95)],
)
def test_bytes_per_vector(rows, limit, recall, device):
    base, queries = split(torch.randn(8000, 30), rows)
    index = build_index(base, recall=recall, bytes_per_vector=limit, device=device)
    assert bytes_of(index) <= limit
    assert recall_of(index, base, queries) >= recall - 0.01


def test_the_error_gives_the_best_recall(device):
    base, queries = split(clusters(6000), 4000)
    with pytest.raises(ValueError, match="bytes_per_vector=5: the best recall") as error:
        build_index(base, recall=0.99, bytes_per_vector=5, device=device)
    best = float(re.search(r"reached is (0\.\d+)", str(error.value))[1])
    index = build_index(base, recall=best, bytes_per_vector=5, device=device)
    assert bytes_of(index) <= 5
    assert recall_of(index, base, queries) == pytest.approx(best, abs=0.02)
    with pytest.raises(ValueError, match="out of reach"):
        build_index(base, recall=best + 0.002, bytes_per_vector=5, device=device)


def test_one_seed_gives_one_index_from_any_input(device, lists_pay, tmp_path):
    base = clusters(8000).half()
    expected = build_index(base.to(device).float().requires_grad_())
    assert expected.centroids.device.type == device
    np.save(tmp_path / "x.npy", base.numpy())
    state = torch.get_rng_state()
    for x in (base, base.double().T.contiguous().T, np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert same(build_index(x, device=device), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not same(build_index(base, device=device, seed=1), expected)


def test_ids(device, lists_pay):
    base, ids = clusters(8000).to(device), torch.randperm(8000, device=device) * 7 + 2**40
    plain, named = build_index(base), build_index(base, ids=ids.cpu().numpy())
    assert plain.nprobe == named.nprobe
    assert torch.equal(named(base[:100])[1], ids[plain(base[:100])[1]])


def test_progress(capsys):
    build_index(clusters(3000))
    assert capsys.readouterr().err == ""
    build_index(clusters(3000), progress=True)
    shown = capsys.readouterr().err
    assert all(label in shown for label in ("reading", "true neighbours", "adding"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(8)}, r"x must have shape \[N, dim\]"),
        ({"x": torch.zeros(0, 8)}, r"x must have shape \[N, dim\]"),
        ({"x": torch.tensor([[1.0], [torch.nan]])}, "row 1 of x is not finite"),
        ({"metric": "dot"}, "metric must be"),
        ({"recall": 95}, "recall must be above 0 and at most 1"),
        ({"recall": 0}, "recall must be above 0 and at most 1"),
        ({"recall": float("nan")}, "recall must be above 0 and at most 1"),
        ({"recall": "high"}, "recall must be a number"),
        ({"k": 0}, "k must be at least 1"),
        ({"bytes_per_vector": 0}, "bytes_per_vector must be at least 1"),
        ({"queries": torch.zeros(5, 9)}, r"queries must have shape \[\.\.\., 8\]"),
        ({"queries": torch.zeros(0, 8)}, "queries must hold at least one"),
        ({"queries": torch.full((1, 8), torch.inf)}, "row 0 of queries is not finite"),
        ({"ids": torch.arange(59)}, r"ids must have shape \[60\]"),
        ({"ids": torch.zeros(60, dtype=torch.int64)}, "ids must be distinct"),
        ({"device": "meta"}, "device must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_index(**{"x": torch.randn(60, 8), **arguments})
