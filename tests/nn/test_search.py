import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import reference
from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    every_kind,
    filled,
    fitted,
    four_corners,
    main_kinds,
    pair_scores,
    quantized_kinds,
    vectors,
)
from torchpq.nn import IVFPQIndex, PQIndex
from watch import Watch


@every_kind
def test_results_are_the_true_top_k(kind, device):
    index, queries = filled(kind, device), vectors(9, 2, device)
    for k in (None, 1, 400):
        assert_searches_right(index, queries, k)
    index.k, index.nprobe = 4, 1000
    assert assert_searches_right(index, queries)[1].shape == (9, 4)


@every_kind
def test_filters_give_the_top_k_of_what_remains(kind, device):
    index, queries = filled(kind, device), vectors(9, 2, device)
    exclude = index(queries)[1][:, ::2].clone()
    exclude[::2, -2:] = -1
    allow = torch.randint(-5, 1000, (300,), device=device)
    assert_searches_right(index, queries, allow=allow)
    assert_searches_right(index, queries, exclude=exclude)
    assert_searches_right(index, queries, exclude=exclude[0])
    assert_searches_right(index, queries, 200, allow, exclude)
    assert_same(index(queries, exclude=exclude[:, :0]), index(queries))
    assert (index(queries, allow=allow[:0])[1] == -1).all()
    assert_same(
        index(queries, 5, allow.tolist(), exclude.int().cpu()), index(queries, 5, allow, exclude)
    )


@main_kinds
def test_filters_on_huge_sparse_ids(kind, device):
    index, queries = fitted(kind, device), vectors(5, 2, device)
    ids = index.add(vectors(100, 1), 2**63 - 1 - torch.arange(100) * 2**40)
    allow = torch.cat([ids[::2], ids.new_tensor([-1, 0, 7])])
    assert_searches_right(index, queries, 60, allow, ids[:10].expand(5, -1))


@every_kind
def test_leading_and_empty_dimensions(kind, device):
    index, queries = filled(kind, device), vectors(6, 2, device)
    scores, ids = index(queries)
    exclude = ids[:, :2]
    expected = [part.view(2, 3, 10) for part in index(queries, exclude=exclude)]
    assert_same(index(queries.view(2, 3, DIM), exclude=exclude.view(2, 3, 2)), expected)
    torch.testing.assert_close(index(queries[0]), (scores[0], ids[0]))
    assert index(queries[:0], exclude=exclude[:0])[1].shape == (0, 10)
    assert index(queries, 0, exclude=exclude)[1].shape == (6, 0)


@every_kind
def test_an_empty_index_has_empty_slots(kind, device):
    assert (assert_searches_right(fitted(kind, device), vectors(2, 2, device))[1] == -1).all()


@pytest.mark.parametrize("refine", [0, 2])
def test_four_corners(device, refine):
    query = torch.tensor([1.0, 2], device=device)
    index = four_corners(device, refine=refine)
    scores, ids = index(query, 6)
    assert scores.tolist() == [5, 65, 85, 145, math.inf, math.inf]
    assert ids.tolist() == [0, 1, 2, 3, -1, -1]
    assert index(query, 3, allow=torch.tensor([2]))[1].tolist() == [2, -1, -1]
    assert index(query, 3, allow=torch.tensor([0]))[1].tolist() == [0, -1, -1]
    scores, ids = four_corners(device, metric="ip", refine=refine)(query, 5)
    assert (scores.tolist(), ids.tolist()) == ([30, 20, 10, 0, -math.inf], [3, 1, 2, 0, -1])


@pytest.mark.parametrize("refine", [0, 2])
def test_large_k_of_ties_comes_in_storage_order(device, refine):
    index = four_corners(device, [(0, 0)] * 3000, refine=refine)
    assert index(torch.ones(2, device=device), 2049)[1].tolist() == list(range(2049))


def test_many_queries(device):
    index, query = filled("ivf", device), vectors(1, 2, device)
    assert (index(query.expand(65_536, -1), 1)[1] == index(query, 1)[1]).all()


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "hamming"])
def test_scores_are_those_of_the_reconstruction(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    (scores, ids), metric = index(queries), getattr(index, "metric", "ip")
    found = index.reconstruct(ids, refined=index.refine > 0)
    torch.testing.assert_close(scores, pair_scores(queries, found, metric), rtol=1e-5, atol=2e-5)
    if metric == "cosine":
        torch.testing.assert_close(found, normalize(found, dim=-1))


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if "cosine" in kind])
def test_the_cosine_ignores_lengths_and_is_zero_for_a_zero_query(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    scores, ids = index(queries)
    for scale in (2.0**-80, 2.0**80):
        torch.testing.assert_close(index(queries * scale), (scores, ids))
    assert (index(queries * 0)[0] == 0).all()


@pytest.mark.parametrize("nlist", [0, 16])
def test_a_large_common_direction_costs_the_cosine_no_recall(nlist, device):
    x = normalize(torch.randn(5000, 64) + 3).to(device)
    base, queries, recalls = x[1000:], x[:1000], {}
    truth = reference.knn(queries, base, 10)[1]
    for metric in ("l2", "cosine"):
        index = (
            IVFPQIndex(64, nlist, 16, 6, metric=metric, nprobe=8)
            if nlist
            else PQIndex(64, 16, 6, metric=metric)
        )
        index.to(device).fit(base).add(base)
        recalls[metric] = (index(queries)[1][..., None] == truth[:, None]).any(1).float().mean()
    assert recalls["cosine"] >= recalls["l2"]


@pytest.mark.parametrize("refine", [0, 2])
def test_a_zero_vector_has_cosine_zero(refine, device):
    index = PQIndex(2, 2, 1, metric="cosine", refine=refine).to(device).fit(torch.eye(2))
    index.add(torch.tensor([[0.0, 0], [0, 7], [5, 5]]))
    query = torch.tensor([3.0, -4], device=device, requires_grad=True)
    scores, ids = index.requires_grad_()(query, 3)
    assert ids.tolist() == [0, 2, 1]
    assert scores.tolist() == pytest.approx([0, -0.2 / math.sqrt(2), -0.8], abs=1e-3)
    assert scores[0] == 0
    assert not index.reconstruct(0, refined=refine > 0).any()
    assert not torch.autograd.grad(scores[0], query)[0].any()


@quantized_kinds
def test_a_nan_query_gets_empty_slots_and_leaves_the_others(kind, device):
    index, queries = filled(kind, device), vectors(3, 2, device)
    expected = index(queries)[1]
    queries[1, 4], expected[1] = math.nan, -1
    assert_same(index(queries)[1], expected)


@every_kind
def test_queries_as_users_bring_them(kind, device):
    index, queries = filled(kind, device), (vectors(5, 2, device) * 8).round()
    expected = index(queries)
    variants = (queries.half(), queries.bfloat16(), queries.double(), queries.long())
    for variant in (*variants, queries.T.contiguous().T, queries.cpu().numpy(), queries.tolist()):
        torch.testing.assert_close(index(variant), expected)
    assert_same(index(queries, np.int64(10)), expected)


@every_kind
def test_autocast_and_tf32_change_nothing(kind, device):
    x, queries = vectors(300, 1, device), vectors(40, 2, device)

    def run():
        index = fitted(kind, device).fit(x)
        index.add(x)
        return index.state_dict(), index(queries)

    expected = run()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_same(run(), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("ivf", ["_search_pq_codes"]),
        ("ivf-cosine-rotate", ["_search_pq_codes"]),
        ("ivf-rotate-refine", ["_search_pq_codes"]),
        ("points-cosine", ["_search_points"]),
        ("scalar-cosine-refine", ["_search_scalar_codes"]),
        ("flat", ["_search_pq_codes"]),
        ("points-ivf-half", ["_search_points"]),
        ("scalar-ivf-ip", ["_search_scalar_codes"]),
    ],
)
def test_a_plain_search_is_one_op(kind, ops, device):
    index, queries = filled(kind, device), vectors(1, 2, device)
    with Watch() as watch:
        index(queries)
    assert watch.ops == ops


@main_kinds
def test_threads_search_one_index(kind, device):
    index, batches = filled(kind, device), vectors(160, 2, device).split(5)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(index, batches)), [index(batch) for batch in batches])


@pytest.mark.cuda
@main_kinds
def test_threads_search_one_index_on_their_own_streams(kind):
    index, batches = filled(kind, "cuda"), vectors(1600, 2, "cuda").split(50)
    expected, streams = [index(batch) for batch in batches], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def search(stream):
        with torch.cuda.stream(stream):
            return [index(batch) for batch in batches]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(search, streams))
    torch.cuda.synchronize()
    assert_same(results, [expected] * 4)


class Neighbours(torch.utils.data.Dataset):
    def __init__(self, index, queries):
        self.index, self.queries = index, queries

    def __len__(self):
        return len(self.queries)

    def __getitem__(self, item):
        return self.index(self.queries[item])[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_search_in_data_loader_workers():
    data = Neighbours(filled("ivf"), vectors(8, 2))
    expected = data.index(data.queries)[1]
    loader = torch.utils.data.DataLoader(data, 2, num_workers=2, timeout=60)
    assert_same(torch.cat(list(loader)), expected)


@pytest.mark.cuda
@every_kind
def test_search_follows_a_side_stream_and_never_waits(kind):
    index, fresh = filled(kind, "cuda"), vectors(4, 2, "cuda")
    allow, exclude = torch.arange(600, device="cuda"), index(fresh)[1][:, :2]
    expected, queries = index(fresh, 5, allow, exclude), torch.zeros_like(fresh)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            queries.copy_(fresh)
            results = index(queries, 5, allow, exclude)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(results, expected)


@main_kinds
def test_one_row_with_a_negative_stride(kind, device):
    index, row = filled(kind, device), vectors(1, 2)
    assert_same(index(row.numpy()[::-1]), index(row.to(device)))
    assert index.add(row.numpy()[::-1], torch.tensor([1]).numpy()[::-1]).tolist() == [1]
