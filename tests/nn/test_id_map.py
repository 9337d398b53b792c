"""Finding ids, what a small change costs, and giving memory back."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch

from benchmarks.measure import peak_memory
from nn.helpers import (
    DIM,
    assert_same,
    assert_searches_right,
    every_kind,
    filled,
    fitted,
    main_kinds,
    vectors,
)
from nn.test_faults import Interrupt
from nn.test_updates import held_bytes
from torchpq import _inputs
from torchpq.nn import FlatIndex, IVFFlatIndex, IVFPQIndex, IVFSQIndex, PQIndex, from_state_dict
from torchpq.nn._indexes.storage.direct import appended_directly
from watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
dense_or_hashed = pytest.mark.parametrize(
    "factor", [1, 0x2545F4914F6CDD1D], ids=["dense", "hashed"]
)


def spread(numbers, factor):
    """Distinct ids of up to 63 bits."""
    return torch.as_tensor(numbers, dtype=torch.int64) * factor & (2**63 - 1)


def has_map(index):
    return index._storage.id_map.numel() > 0


@every_kind
def test_ids_and_contains(kind, device):
    index = filled(kind, device)
    index.remove([0, 30])
    assert_same(index.ids, index.state_dict()["ids"])
    assert index.ids.device.type == index.contains([3]).device.type == device
    index.ids.zero_()
    asked = torch.arange(-4, 996).view(2, 5, -1)
    held = (asked % 3 == 0) & (asked > 0) & (asked < 900) & (asked != 30)
    for given in (asked, asked.short(), asked.numpy().astype(np.int32), asked.tolist()):
        assert_same(index.contains(given), held)
    assert_same(index.contains(asked.permute(2, 0, 1)), held.permute(2, 0, 1))
    assert index.contains(3).tolist() is True
    assert index.contains([]).shape == (0,)
    index.reset()
    assert index.ids.shape == (0,)
    assert not index.contains(asked).any()


def test_ids_cannot_be_set_and_contains_names_what_is_wrong():
    index = filled("ivf")
    with pytest.raises(AttributeError, match="ids"):
        index.ids = torch.arange(300)
    with pytest.raises(TypeError, match="ids must hold int64 ids, got floating-point"):
        index.contains([1.5])
    with pytest.raises(TypeError, match="not a bool mask"):
        index.contains(torch.ones(3).bool())


@dense_or_hashed
@pytest.mark.parametrize("nlist", [0, 70])
@pytest.mark.parametrize("scripted", [False, True])
def test_an_index_keeps_up_with_a_dictionary(scripted, nlist, factor, device):
    settings = {"fields": {"turn": torch.int64}}
    index = IVFFlatIndex(DIM, nlist, **settings) if nlist else FlatIndex(DIM, **settings)
    index = index.to(device).fit(vectors(400, 0))
    index = torch.jit.script(index) if scripted else index
    rng, held, every = random.Random(0), {}, spread(range(1500), factor)
    for turn in range(120):
        ids = every[rng.sample(range(1500), rng.choice([1, 1, 2, 9, 40, 600]))]
        if turn % 3 == 2:
            gone = [held.pop(it) for it in ids.tolist() if it in held]
            assert index.remove(ids.repeat(2)) == len(gone)
        else:
            x = vectors(len(ids), turn)
            index.add(x, ids, True, None, {"turn": torch.tensor(turn)})
            held |= {it: [*row, turn] for it, row in zip(ids.tolist(), x.tolist(), strict=True)}
        if turn % 50 == 49:
            index.shrink()
        assert index.contains(every).tolist() == [it in held for it in every.tolist()]
        ids = torch.tensor(list(held))
        found = torch.cat([index.reconstruct(ids), index.get_fields(ids)["turn"][:, None]], 1)
        assert (found.tolist(), index.ntotal) == (list(held.values()), len(held))


def test_steady_turnover_seldom_builds_the_map_and_never_fills_it(device):
    index, x = fitted("flat", device), vectors(20, 2, device)
    index.add(vectors(1000, 1))
    with Watch() as calls:
        for first in range(0, 4000, 20):
            assert index.remove(torch.arange(first, first + 20)) == 20
            index.add(x)
            assert not has_map(index) or (index._storage.id_map == -1).float().mean() >= 0.25
    assert 2 <= calls.work.count("_map_ids") <= 20


@dense_or_hashed
@pytest.mark.parametrize("kind", ["flat", "ivf", "ivf-rotate-refine"])
def test_a_small_change_touches_nothing_large(kind, factor, device):
    index, ids = fitted(kind, device), spread(range(20_000), factor).to(device)
    index.add(vectors(20_000, 1), ids)
    x = vectors(5, 2, device)
    index.contains(ids[:1])
    with Watch() as calls:
        index.add(x, ids[100:105], replace=True)
        assert index.remove(ids[:5]) == 5
        index.add(x, ids[:5])
        index.reconstruct(ids[7:12])
        assert index.contains(ids[7:12]).all()
    assert {"_find_ids", "_vacate_rows", "_write_rows"} <= set(calls.work)
    assert calls.largest_work <= DIM * DIM
    assert "_map_ids" not in calls.work


@pytest.mark.parametrize("fields", [0, 20])
def test_small_changes_take_few_calls_whatever_the_columns(fields, device):
    values = {f"f{number}": torch.ones(1, device=device) for number in range(fields)}
    index = IVFPQIndex(DIM, 8, 4, 4, fields=dict.fromkeys(values, torch.float32)).to(device)
    x, ids = vectors(2000, 1, device), torch.arange(256, device=device)
    index.fit(x).add(x, fields={name: 0.0 for name in values})
    index.contains(ids)
    with Watch() as adding:
        index.add(x[:1], fields=values)
    with Watch() as reading:
        index.reconstruct(ids[:100])
    assert len(adding.work) <= 10, adding.work
    assert len(reading.work) <= 8, reading.work
    if not fields:
        with Watch() as replacing:
            index.add(x[:100], ids[:100], replace=True)
        assert len(replacing.work) <= 26, replacing.work


@pytest.mark.parametrize("kind", ["flat", "ivf-ip", "ivf-rotate-refine"])
def test_few_rows_land_alike_with_a_transaction_and_without(kind, device, monkeypatch):
    direct, nested, outcomes = filled(kind, device), filled(kind, device), []

    def noted(*arguments):
        outcomes.append(appended_directly(*arguments))
        return outcomes[-1]

    monkeypatch.setattr("torchpq.nn._indexes.adding.appended_directly", noted)
    for turn in range(150):
        x = vectors(1 + turn % 8, turn, device)
        ids = None if turn % 2 else 10**6 * (150 - turn) + torch.arange(len(x))
        added = direct.add(x, ids)
        with nested._editing():
            assert_same(nested.add(x, ids), added)
        assert direct.contains(added).all()
    assert 50 < sum(outcomes[::2]) < 150
    assert not any(outcomes[1::2])
    assert_same(list(direct.buffers()), list(nested.buffers()))
    assert_same(direct.state_dict(), nested.state_dict())
    assert direct.ntotal == nested.ntotal


@main_kinds
def test_the_map_is_built_by_no_search_and_is_not_saved(kind, device):
    index, queries = filled(kind, device), vectors(3, 2, device)
    index(queries, allow=torch.arange(90), exclude=torch.arange(9))
    index.add(queries)
    index.add(queries, [5000, 5002, 5001])
    assert index.ids.numel() == 306
    assert not has_map(index)
    state, pickled, buffers = index.state_dict(), pickle.dumps(index), held_bytes(index)
    index.contains([3])
    assert has_map(index)
    assert_same(index.state_dict(), state)
    assert held_bytes(index) == buffers
    assert len(pickle.dumps(index)) < len(pickled) + 100  # it names tensors by their addresses
    assert not has_map(copy.deepcopy(index))
    assert not has_map(torch.jit.script(index))


@pytest.mark.parametrize("kind", ["flat", "ivf-ip"])
@pytest.mark.parametrize(
    "change",
    [
        lambda index: index.add(vectors(1, 5), [1]),
        lambda index: index.add(vectors(4, 5), [3, 4, 897, 60], True),
        lambda index: index.add(vectors(1, 5).expand(20, -1), torch.arange(20), True),
        lambda index: index.remove([0, 897, 894, 5]),
        lambda index: index.shrink(),
    ],
)
def test_an_interrupted_change_leaves_the_map_right(kind, change, device):
    index, every = filled(kind, device), torch.arange(900)
    before = index.state_dict(), index._rows_of(every.to(device))
    for ops in range(1, 1000):
        try:
            with Interrupt(ops):
                change(index)
        except KeyboardInterrupt:
            assert has_map(index)
            assert_same((index.state_dict(), index._rows_of(every.to(device))), before)
        else:
            break
    assert 1 < ops < 999
    assert_same(index.contains(every), torch.isin(every, index.ids.cpu()))


def test_the_map_notices_ids_that_were_overwritten_as_buffers(device):
    index = filled("ivf", device)
    other = copy.deepcopy(index)
    other.remove([0])
    other.add(vectors(300, 1)[:1], [1])
    assert index.contains([0, 1]).tolist() == [True, False]
    for own, theirs in zip(index.buffers(), other.buffers(), strict=True):
        own.copy_(theirs)
    assert index.contains([0, 1]).tolist() == [False, True]
    index.load_state_dict(filled("ivf").state_dict())
    assert index.contains([0, 1]).tolist() == [True, False]


@pytest.mark.parametrize("scripted", [False, True])
def test_the_map_follows_a_move_between_devices(scripted, device):
    index = torch.jit.script(filled("ivf")) if scripted else filled("ivf")
    assert index.remove(torch.tensor([0])) == 1
    index.to(device).add(vectors(1, 2), torch.tensor([5000]))
    assert index.contains(torch.tensor([0, 3, 5000])).tolist() == [False, True, True]
    index.shrink()
    index.add(vectors(1, 2))
    index.cpu().add(vectors(1, 2))
    assert index.contains(torch.tensor([5001, 5002, 5003])).tolist() == [True, True, False]


def test_a_map_made_in_inference_mode_takes_changes_outside_it(device):
    index = filled("ivf", device)
    with torch.inference_mode():
        index.contains([0])
    assert index.remove([0]) == 1
    assert has_map(index)
    assert index.contains([0, 3]).tolist() == [False, True]


class Membership(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, ids):
        return self.index.contains(ids)


@pytest.mark.parametrize("how", ["trace", "export"])
def test_a_recording_of_contains_is_a_snapshot(how, device):
    model, ids = Membership(filled("ivf", device)), torch.arange(-3, 997, device=device)
    wanted = model(ids)
    if how == "trace":
        graph = torch.jit.trace(model, ids.flip(0))
    else:
        graph = torch.export.export(model, (ids.flip(0),)).module()
    model.index.remove(ids[:100])
    assert_same(graph(ids), wanted)
    assert_same(model(ids), wanted & (ids >= 97))


def test_lookups_inside_compiled_code_and_transforms(device):
    index, ids = filled("ivf", device), torch.tensor([3, -1, 6], device=device)

    def total(scale):
        return (index.reconstruct(ids) * scale).sum() + index.contains(ids).sum()

    one = torch.ones((), device=device)
    gradient = torch.func.grad(total)(one)
    compiled = torch.compile(total, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(one), total(one))
        index.remove([0])
    torch.testing.assert_close(gradient + 2, total(one))
    torch.compiler.reset()


class Listing(Membership):
    def forward(self):
        return self.index.ids


def test_a_saved_script_has_ids_contains_and_shrink(device):
    index, file = filled("ivf", device), io.BytesIO()
    torch.jit.save(torch.jit.script(Listing(index)), file)
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    for it in (script.index, index):
        it.remove(torch.arange(100))
        it.shrink()
    assert_same((script(), getattr(script.index, "__ids_getter")()), (index.ids, index.ids))
    assert_same(script.index.contains(torch.arange(200)), index.contains(torch.arange(200)))
    assert script.index._storage.ids.rows.numel() == index.ntotal + 1


@every_kind
def test_shrink_gives_back_all_spare_rows_and_changes_no_answer(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    index.add(vectors(1, 5).expand(40, -1))  # ties, and a list that moves
    index.remove(torch.arange(100, 700))
    before, size = (index.state_dict(), index(queries, 200)), held_bytes(index)
    index.shrink()
    assert_same(index.state_dict(), before[0])
    torch.testing.assert_close(index(queries, 200), before[1])
    assert held_bytes(index) == held_bytes(from_state_dict(before[0])) < size
    assert not has_map(index)
    index.add(queries)
    assert index.remove([0]) == 1
    assert_searches_right(index, queries)
    index.remove(index.ids)
    index.shrink()
    assert held_bytes(index) == held_bytes(fitted(kind, device))


def test_shrink_leaves_mapped_rows_in_their_file(tmp_path):
    torch.save(filled("ivf").state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", mmap=True)
    index = from_state_dict(state)
    assert index.contains([3, 4]).tolist() == [True, False]
    index.shrink()
    assert index._storage.codes.rows.data_ptr() == state["codes"].data_ptr()


@pytest.mark.parametrize("kind", ["flat", "ivf-ip"])
def test_where_rows_land_does_not_depend_on_chunks(kind, device, monkeypatch):
    def grown():
        index = filled(kind, device)
        index.add(vectors(70_000, 3), torch.arange(70_000).flip(0), replace=True)
        index.add(vectors(40_000, 4))  # moves more rows than one share
        return index

    whole = grown()
    monkeypatch.setattr(_inputs, "chunk_rows", lambda *_: 9000)
    assert_same(list(grown().buffers()), list(whole.buffers()))
    assert_same(whole.ids.sort().values, torch.arange(110_000))
    alone = fitted(kind, device)
    ids = alone.add(vectors(70_000, 3), torch.arange(70_000).flip(0))
    assert_same(whole.reconstruct(ids), alone.reconstruct(ids))


def test_a_repeat_among_very_many_ids_is_named(device):
    index, ids = FlatIndex(1).to(device), spread(range(600_000), 0x2545F4914F6CDD1D)
    for repeated in (1, 2, 3, 4):
        with pytest.raises(ValueError, match=f"distinct, but {ids[repeated]} repeats"):
            index.add(torch.zeros(len(ids) + 1, 1), torch.cat([ids, ids[repeated, None]]))
    assert_same(index.add(torch.zeros(len(ids), 1), ids), ids)


@pytest.mark.slow
@pytest.mark.parametrize("given_ids", [False, True])
@pytest.mark.parametrize(
    "make",
    [lambda: IVFPQIndex(32, 16, 16, 4), lambda: PQIndex(32, 16, 4), lambda: IVFSQIndex(32, 16, 4)],
)
def test_a_large_add_peaks_below_twice_the_index(make, given_ids, device):
    count = 3_000_000 if device == "cpu" else 12_000_000  # beside which a chunk is small
    x = torch.randn(count // 1000, 32, device=device).half().repeat(1000, 1)
    index = make().to(device).fit(x[:1000])
    ids = spread(range(count), 0x2545F4914F6CDD1D).to(device) if given_ids else None
    peak = peak_memory(lambda: index.add(x, ids), device)
    assert index.ntotal == count
    assert held_bytes(index) < peak <= 2 * held_bytes(index)
