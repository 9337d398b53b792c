"""`where`, `allow`, `exclude` and `nprobe`: their answers, their promise and their errors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reference
from leaks import with_peak
from nn.helpers import (
    DIM,
    FIELDS,
    MAKERS,
    TESTS,
    assert_ranges_right,
    assert_same,
    assert_searches_right,
    every_kind,
    field_values,
    filled,
    fitted_with_fields,
    labelled,
    main_kinds,
    pair_scores,
    thresholds_at,
    vectors,
)
from nn.strategies import filters
from torchpq.nn import FlatIndex, IVFFlatIndex, IVFPQIndex, IVFSQIndex
from watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IDS = torch.arange(300) * 3


def ops_of(call):
    """Views aside."""
    with Watch() as watch:
        call()
    return watch.work


@every_kind
def test_drawn_filters_give_the_true_answers(kind, device):
    index = labelled(kind, device)
    index.set_fields(IDS[:40:4], {"price": math.nan})

    @settings(
        max_examples=25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def run(data):
        queries = vectors(data.draw(st.sampled_from([1, 3, 20])), 2, device)
        chosen = data.draw(filters(len(queries), IDS.to(device)))
        assert_searches_right(index, queries, data.draw(st.sampled_from([0, 1, 10, 70])), **chosen)
        thresholds = thresholds_at(index, queries, data.draw(st.integers(0, 299)))
        limit = data.draw(st.none() | st.integers(0, 100))
        assert_ranges_right(index, queries, thresholds, **chosen, limit=limit)

    run()


@pytest.mark.parametrize("test", TESTS)
def test_each_test_on_six_rows(test, device):
    index = FlatIndex(1, fields={"n": torch.int64, "f": torch.float32}).to(device)
    values = {"n": [0, 1, 2, 3, 6, -1], "f": [0, 1, 2, 3, 6, math.nan]}
    index.add(torch.arange(6.0)[:, None], fields=values)
    value, integers, floats = {
        "==": (2, [2], [2]),
        "!=": (2, [0, 1, 3, 4, 5], [0, 1, 3, 4, 5]),
        "<": (2, [0, 1, 5], [0, 1]),
        "<=": (2, [0, 1, 2, 5], [0, 1, 2]),
        ">": (2, [3, 4], [3, 4]),
        ">=": (2, [2, 3, 4], [2, 3, 4]),
        "in": ([6, 1, 6], [1, 4], [1, 4]),
        "not in": ([6, 1, 6], [0, 2, 3, 5], [0, 2, 3, 5]),
        "has_all": (3, [3, 5], None),
        "has_any": (5, [1, 3, 4, 5], None),
        "has_none": (5, [0, 2], None),
    }[test]
    for field, expected in (("n", integers), ("f", floats)):
        if expected is not None:
            ids = index(torch.zeros(1, device=device), 6, where={f"{field} {test}": value})[1]
            assert ids.tolist() == expected + [-1] * (6 - len(expected))


def test_values_as_users_bring_them(device):
    index, queries = labelled("ivf", device), vectors(3, 2, device)
    index.set_fields([3, 6], {"price": 19.99, "tags": [2**60, 2**60 + 1]})

    def found(key, value):
        return index(queries, 300, where={key: value})[1].sort().values[:, -2:].tolist()

    doubles = torch.tensor([19.99] * 3, dtype=torch.float64, device=device)
    for price in (19.99, np.float32(19.99), [19.99], doubles, doubles.cpu().numpy(), doubles[0]):
        assert found("price ==", price) == [[3, 6]] * 3
    for tags in (2**60 + 1, np.uint64(2**60 + 1), [2**60 + 1]):
        assert found("tags ==", tags) == [[-1, 6]] * 3
    ones = torch.ones(3, device=device)
    for one in (True, 1.0, np.ones(3, ">u2"), ones.bool(), ones.char(), ones.int().cpu()):
        assert found("shop ==", one) == found("shop ==", 1)
        assert found("price ==", one) == found("price ==", 1.0)
    for ids in ({3, 6}, range(3, 7), (6, 3), np.array([[3, 6]])):
        assert found("id in", ids) == [[3, 6]] * 3
    assert found("id in", []) == [[-1, -1]] * 3
    assert found("price <", math.inf) == found("id not in", [])
    assert_same(index(queries, where={}), index(queries))


@main_kinds
def test_values_broadcast_against_the_leading_dimensions(kind, device):
    index, queries = labelled(kind, device), vectors(6, 2, device)
    shops, ids = torch.arange(3, device=device), torch.randint(900, (2, 1, 400), device=device)
    flat = {"shop ==": shops.repeat(2)}, ids.expand(2, 3, -1).flatten(0, 1)
    expected = assert_searches_right(index, queries, 4, where=flat[0], allow=flat[1])
    found = index(queries.view(2, 3, DIM), 4, where={"shop ==": shops}, allow=ids)
    assert_same(found, [part.view(2, 3, 4) for part in expected])
    alone = index(queries[4], 4, where={"shop ==": shops[1]}, allow=ids[1, 0])
    assert_same(alone[1], expected[1][4])
    assert index(queries[:0], where={"shop ==": shops[:0]}, allow=flat[1][:0])[1].shape == (0, 10)


@main_kinds
@pytest.mark.parametrize("scale", [1, 2**50])
def test_allow_as_ids_as_a_mask_and_for_each_query(kind, scale, device):
    index, queries = fitted_with_fields(kind, device), vectors(4, 2, device)
    ids = torch.cat([torch.arange(100), 100 + torch.arange(100) * scale]).to(device)
    index.add(vectors(200, 1), ids, fields=field_values(ids))
    mask = torch.arange(90, device=device) % 3 == 2  # true at its end, and shorter than the ids
    expected = assert_searches_right(index, queries, 40, ids[:90][mask])
    assert ((expected[1] >= 0).sum(1) == 30).all()
    padded = torch.cat([ids[:90][mask], ids.new_tensor([-1, -7, 2**63 - 1])])
    for allow in (mask, mask.cpu().numpy(), mask.tolist(), padded):
        assert_same(index(queries, 40, allow), expected)
    torch.testing.assert_close(index(queries, 40, padded.repeat(4, 1)), expected)
    assert (index(queries, allow=mask[:0])[1] == -1).all()


@pytest.mark.parametrize("scale", [1, 2**50])
def test_allow_takes_the_id_map_if_there_is_one_and_never_builds_it(scale, device):
    index, queries = fitted_with_fields("ivf", device), vectors(4, 2, device)
    ids = torch.arange(300, device=device) * scale
    index.add(vectors(300, 1), ids, fields=field_values(ids))
    allow = torch.cat([ids[::30], ids.new_tensor([-1, -7, 2**63 - 1])])
    for has_map in (False, True):
        assert ("_find_ids" in ops_of(lambda: index(queries, allow=allow))) == has_map
        assert_searches_right(index, queries, 20, allow)
        assert index._storage.has_map() == has_map
        index.remove(allow[:3])


def test_nprobe_holds_for_one_call(device):
    index, queries = filled("ivf", device), vectors(5, 2, device)
    before, narrow = index(queries, 50), assert_searches_right(index, queries, 50, nprobe=1)
    assert not torch.equal(before[1], narrow[1])
    assert_same(index(queries, 50), before)
    index.nprobe = 1
    assert_same((index(queries, 50), index(queries, 50, nprobe=np.int64(3))), (narrow, before))
    flat = filled("flat", device)
    assert_same(flat(queries, nprobe=1), flat(queries))


# The promise.


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if "ivf" in kind])
def test_slots_are_filled_from_the_farthest_lists(kind, device):
    index, query = labelled(kind, device), vectors(1, 2, device)
    ranking = index(query, 300, nprobe=64)[1][0]
    farthest, others = ranking[-10:], ranking[:-10]
    index.set_fields(farthest, {"shop": 100})
    for chosen in ({"allow": farthest}, {"allow": farthest[None]}, {"where": {"shop >": 99}}):
        assert_same(index(query, nprobe=1, **chosen)[1][0], farthest)
    assert (index(query, exclude=others, nprobe=1)[1] == -1).any()
    assert_same(index(query, allow=ranking, exclude=others, nprobe=1)[1][0], farthest)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: IVFFlatIndex(16, 64, metric="ip", **options),
        lambda **options: IVFSQIndex(16, 64, metric="cosine", **options),
        lambda **options: IVFPQIndex(16, 64, 8, 5, refine=4, **options),
    ],
    ids=["flat", "scalar", "refined"],
)
def test_recall_among_the_passing_rows_is_that_of_an_unfiltered_search(make, device):
    x, queries = torch.randn(6000, 16).to(device), torch.randn(200, 16).to(device)
    index, draws = make(nprobe=8, fields=FIELDS).to(device).fit(x), torch.rand(6000).to(device)
    index.add(x, fields={"shop": x[:, 0] > 2.3, "price": draws, "tags": 0})
    scores = pair_scores(queries, x, index.metric) * (1 if index.metric == "l2" else -1)

    def recall(passes, **chosen):
        truth = reference.top_k(scores.masked_fill(~passes, math.nan), 10, "l2")[1]
        found = index(queries, **chosen)[1]
        assert (found >= 0).all()
        return (found[:, :, None] == truth[:, None]).any(1).float().mean()

    least = recall(draws >= 0) - 0.02
    assert 0.5 < least < 0.95
    for share in (0.9, 0.5, 0.1, 0.01):
        assert recall(draws < share, allow=(draws < share).nonzero().flatten()) > least
        assert recall(draws < share, where={"price <": share}) > least
    assert recall(x[:, 0] > 2.3, where={"shop ==": True}) > least  # all in one corner


@pytest.mark.parametrize("kind", ["ivf-ip", "ivf-rotate-refine", "scalar-ivf-ip"])
def test_a_query_probes_the_same_lists_in_any_batch(kind, device):
    index, queries = labelled(kind, device), vectors(40, 2, device)
    limits = torch.linspace(0, 25, 40, device=device)
    together = index(queries, where={"price <=": limits}, nprobe=1)[1]
    alone = [
        index(*it[:1], where={"price <=": it[1]}, nprobe=1)[1]
        for it in zip(queries, limits, strict=True)
    ]
    assert_same(together, torch.stack(alone))


@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine", "scalar-ivf-ip", "points-cosine"])
def test_gradients_under_a_filter(kind, device):
    index, queries = labelled(kind, device), vectors(5, 2, device).requires_grad_()
    scores, ids = index(queries, where={"shop ==": torch.arange(5), "price >": 3})
    again = pair_scores(queries, index.reconstruct(ids, index.refine > 0), index.metric)
    gradients = (torch.autograd.grad(it.square().sum(), queries) for it in (scores, again))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


# Cost.


def test_a_long_exclude_is_an_allow_of_the_others_in_little_memory(device):
    index, ids = FlatIndex(4).to(device), torch.randperm(30_000, device=device)
    index.add(torch.randn(30_000, 4))
    queries = torch.randn(200, 4, device=device)
    expected, usual = with_peak(lambda: index(queries, allow=ids[20_000:]), device)
    found, peak = with_peak(lambda: index(queries, exclude=ids[:20_000]), device)
    assert_same(found, expected)
    assert peak < usual + 2**20  # searching for 20,000 more would take 80 MB


def test_a_filtered_search_is_few_ops(device):
    index, queries = labelled("scalar-ivf-ip", device), vectors(4, 2, device)
    shops, ids = torch.arange(4, device=device), torch.arange(40, device=device)
    search = "_search_scalar_codes"
    assert ops_of(lambda: index(queries, 3, ids.view(4, 10), ids, {"shop ==": shops})) == [search]
    assert ops_of(lambda: index(queries, 3, ids)) == [
        "clamp",
        "zeros",
        "index_fill_",
        "take",
        search,
    ]


# Bad input.


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ({"where": {"colour ==": 1}}, ValueError, "unknown field 'colour'.* id, shop, price, tags"),
        ({"where": {"shop =": 1}}, ValueError, "'shop =', .* ==, !=, <, .* not in, has_all"),
        ({"where": {"shop": 1}}, ValueError, "'shop', which must be a field, a space and"),
        ({"where": {"shop==": 1}}, ValueError, "'shop==', which must be a field, a space and"),
        ({"where": {"price has_any": 1}}, ValueError, "has_any needs an int64 field.* not in$"),
        ({"where": "shop == 1"}, TypeError, "where must be a dict"),
        ({"where": {("shop", "=="): 1}}, TypeError, "strings for keys"),
        ({"where": {"shop ==": [1, 2]}}, ValueError, r"'shop =='.* queries \[3, 12\], got \[2\]"),
        ({"where": {"shop ==": [[1]] * 3}}, ValueError, r"'shop =='.* got \[3, 1\]"),
        ({"where": {"shop in": 1}}, ValueError, r"'shop in'\] must have shape \[..., E\]"),
        ({"where": {"shop in": [[1], [2]]}}, ValueError, r"'shop in'.* got \[2, 1\]"),
        ({"where": {"shop <": 2.5}}, ValueError, r"'shop <'\] has the value 2.5"),
        ({"where": {"shop <": torch.tensor(2.5)}}, TypeError, r"'shop <'\] tests an int64 field"),
        ({"where": {"tags has_any": 2**63}}, ValueError, "'tags has_any'.* overflows int64"),
        ({"where": {"price <": 1e39}}, ValueError, "'price <'.* overflows float32"),
        ({"where": {"price <": torch.tensor(1e39, dtype=float)}}, ValueError, "overflows float32"),
        ({"where": {"price <": torch.tensor(1j)}}, TypeError, "'price <'.* must be real"),
        ({"where": {"shop ==": "a"}}, TypeError, "'shop =='.* real numbers"),
        ({"where": {"shop ==": None}}, TypeError, "'shop =='.* real numbers"),
        ({"allow": 3}, ValueError, r"allow must have shape \[..., E\]"),
        ({"allow": torch.ones(3, 900).bool()}, ValueError, "bool mask must be 1-D"),
        ({"allow": torch.ones(3, 900).byte()}, TypeError, "looks like a mask.*bool"),
        ({"nprobe": 0}, ValueError, "nprobe must be at least 1, got 0"),
        ({"nprobe": 2.5}, TypeError, "nprobe must be an integer"),
    ],
)
def test_a_bad_filter_is_named(chosen, error, message, device):
    index, queries = labelled("ivf", device), vectors(3, 2, device)
    with pytest.raises(error, match=message):
        index(queries, **chosen)
    with pytest.raises(error, match=message):
        index.range_search(queries, 1, **chosen)


def test_a_script_names_a_bad_filter(device):
    script, queries = torch.jit.script(labelled("ivf", device)), vectors(3, 2, device)
    for chosen, message in (
        ({"where": {"colour ==": torch.tensor(1)}}, "unknown field 'colour'.* id, shop, price"),
        ({"where": {"shop ~": torch.tensor(1)}}, "one of the tests ==, !="),
        ({"where": {"shop ==": torch.tensor(0.5)}}, "tests an int64 field"),
        ({"nprobe": 0}, "nprobe must be at least 1"),
    ):
        with pytest.raises(torch.jit.Error, match=message):
            script(queries, **chosen)


def test_as_many_conditions_as_the_kernels_take(device):
    names = [f"f{n}" for n in range(65)]
    index = FlatIndex(DIM, fields=dict.fromkeys(names, torch.int64)).to(device)
    index.add(vectors(70, 1), fields=dict.fromkeys(names, range(70)))
    where, query = {f"{name} !=": n for n, name in enumerate(names)}, vectors(1, 2, device)
    with pytest.raises(ValueError, match=r"where may have 64 entries.* got 65"):
        index(query, where=where)
    del where["f0 !="]
    assert set(index(query, 6, where=where)[1][0].tolist()) == {0, *range(65, 70)}
