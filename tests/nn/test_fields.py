"""Declaring, storing, changing and saving fields."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch

from nn.helpers import (
    DIM,
    FIELDS,
    assert_same,
    every_kind,
    field_values,
    filled,
    labelled,
    main_kinds,
    vectors,
)
from torchpq import build_index
from torchpq.nn import FlatIndex, IVFSQIndex, SQIndex, from_state_dict

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IDS = torch.arange(300) * 3


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@every_kind
def test_fields_follow_their_vectors(kind, device):
    index, queries = labelled(kind, device), vectors(4, 2, device)
    assert index.fields == FIELDS
    assert_same(index(queries), filled(kind, device)(queries))
    index.remove(IDS[::3])
    index.add(vectors(50, 3), IDS[1::6], replace=True, fields=field_values(IDS[1::6] + 1))
    assert_same(index.get_fields(IDS[2::3]), field_values(IDS[2::3]))
    assert_same(index.get_fields(IDS[1::6].view(5, 10)), field_values(IDS[1::6].view(5, 10) + 1))


@main_kinds
def test_set_fields_changes_only_what_it_names(kind, device):
    index = labelled(kind, device)
    expected, rows = index.state_dict(), index.state_dict()["ids"].tolist()
    index.set_fields([[9, -1], [-1, 3]], {"price": [[0.5, 1], [2, 19.99]], "shop": 40})
    for own, price in ((9, 0.5), (3, 19.99)):
        expected["field_price"][rows.index(own)] = price
        expected["field_shop"][rows.index(own)] = 40
    index.set_fields([], {"shop": []})
    index.set_fields([3], {})
    assert_same(index.state_dict(), expected)
    assert index.get_fields([9, -1])["shop"].tolist() == [40, 0]
    with pytest.raises(ValueError, match="id 4 is not in the index"):
        index.get_fields([3, 4])


def test_values_as_users_bring_them(device):
    index, x = (
        FlatIndex(DIM, fields={"n": torch.int64, "f": torch.float32}).to(device),
        vectors(3, 0),
    )
    given = torch.tensor([1, 0, 1])
    dtypes = torch.bool, torch.uint8, torch.int16, torch.uint64, torch.half, torch.double
    for values in (
        *(given.to(device, dtype) for dtype in dtypes),
        *(given.numpy().astype(dtype)[::-1] for dtype in ("?", "u4", ">i8", "f2", "u8")),
        given.float().requires_grad_(),
        [True, False, True],
        (1, 0.0, 1),
    ):
        ids = index.add(x, fields={"n": values, "f": values})
        assert_same(index.get_fields(ids), {"n": given, "f": given.float()})
    extremes = {"n": [-(2**63), 2**63 - 1, 2**60 + 1], "f": [math.nan, -math.inf, 10**30]}
    found = index.get_fields(index.add(x, fields=extremes))
    assert found["n"].tolist() == extremes["n"]
    torch.testing.assert_close(
        found["f"].cpu(), torch.tensor([math.nan, -math.inf, 1e30]), equal_nan=True
    )


def test_fields_are_cut_like_the_chunks_of_a_large_add(device, monkeypatch):
    monkeypatch.setattr("torchpq._inputs.chunk_rows", lambda width, device: 7)
    assert_same(labelled("ivf", device).get_fields(IDS), field_values(IDS))


BAD_VALUES = [
    ({"colour": 1}, ValueError, "unknown field 'colour'.* shop, price, tags"),
    ({"id": 1}, ValueError, "'id' .* cannot be set.* shop, price, tags"),
    ({3: 1}, TypeError, "strings for keys"),
    ({"shop": [1, 2, 3]}, ValueError, r"'shop' must have shape \[2\].* got \[3\]"),
    ({"shop": [[1], [2]]}, ValueError, r"'shop' must have shape \[2\].* got \[2, 1\]"),
    ({"shop": [1, 2.5]}, ValueError, "'shop' has the value 2.5.* int64"),
    ({"shop": [1, math.nan]}, ValueError, "'shop' has the value nan"),
    ({"shop": [1, math.inf]}, ValueError, "'shop' .* overflows int64"),
    ({"shop": [1, 2**63]}, ValueError, "'shop' .* overflows int64"),
    ({"shop": [1, -(2**70)]}, ValueError, "'shop' .* overflows int64"),
    ({"shop": np.array([1, 2**63], "u8")}, ValueError, "'shop' .* overflows int64"),
    ({"shop": [1.0, 2**60 + 1]}, ValueError, f"'shop' would round {2**60 + 1}"),
    ({"price": [1, 1e39]}, ValueError, "'price' .* overflows float32"),
    ({"price": 10**400}, ValueError, "'price' .* overflows float32"),
    ({"price": torch.tensor([1j, 1])}, TypeError, "'price' must be real"),
    ({"shop": ["a", "b"]}, TypeError, "'shop' must be .* real numbers"),
    ({"shop": None}, TypeError, "'shop' must be .* real numbers"),
]


@pytest.mark.parametrize(("values", "error", "message"), BAD_VALUES)
def test_a_bad_value_is_named_and_changes_nothing(values, error, message, device):
    index, fields = labelled("ivf", device), {"tags": 5, "shop": 1, "price": 2.0} | values
    before = index.state_dict()
    with pytest.raises(error, match=message):
        index.add(vectors(2, 3), [3, 1000], replace=True, fields=fields)
    with pytest.raises(error, match=message):
        index.set_fields([3, 6], fields)
    assert_same(index.state_dict(), before)


def test_other_bad_calls(device):
    index, x = labelled("flat", device), vectors(2, 3)
    before = index.state_dict()
    for fields in (None, {"shop": 1, "tags": 1}):
        with pytest.raises(ValueError, match=r"'(shop|price)' is missing.* shop, price, tags"):
            index.add(x, fields=fields)
    with pytest.raises(TypeError, match=r"fields must be a dict .* got list"):
        index.add(x, fields=[1, 2])
    with pytest.raises(TypeError, match=r"fields must be a dict .* got NoneType"):
        index.set_fields([3], None)
    with pytest.raises(ValueError, match="id 4 is not in the index"):
        index.set_fields([3, 4], {"shop": 9})
    with pytest.raises(ValueError, match="6 repeats"):
        index.set_fields([6, 3, 6], {"shop": [1, 2, 3]})
    assert_same(index.state_dict(), before)
    with pytest.raises(ValueError, match="unknown field 'shop'; this index has no fields"):
        filled("flat", device).add(x, fields={"shop": 1})


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (["shop"], TypeError, "fields must be a dict"),
        ("shop", TypeError, "fields must be a dict"),
        ({"id": torch.int64}, ValueError, "cannot declare 'id'"),
        ({"my shop": torch.int64}, ValueError, "identifiers for names, got 'my shop'"),
        ({1: torch.int64}, ValueError, "identifiers for names, got 1"),
        ({"shop": torch.int32}, ValueError, "'shop' must be torch.int64 or torch.float32"),
        ({"shop": torch.arange(3)}, ValueError, "'shop' must be torch.int64 or torch.float32"),
    ],
)
def test_a_bad_declaration_is_named(fields, error, message):
    with pytest.raises(error, match=message):
        FlatIndex(DIM, fields=fields)


def test_the_declaration_is_fixed():
    given = dict(FIELDS)
    index = FlatIndex(DIM, fields=given)
    given.clear()
    with pytest.raises(TypeError, match="does not support item assignment"):
        index.fields["size"] = torch.int64
    with pytest.raises(AttributeError, match="fields is fixed"):
        index.fields = {}
    assert f"fields={FIELDS}" in repr(index)


def test_any_identifier_is_a_name(device):
    names = ["codes", "ids", "keys", "training", "fields", "class", "in", "_", "größe", "field_ids"]
    index = SQIndex(DIM, fields=dict.fromkeys(names, torch.int64)).to(device)
    values = {name: torch.arange(4) + 10 * place for place, name in enumerate(names)}
    ids = index.add(vectors(4, 0), fields=values)
    for twin in (index, from_state_dict(index.state_dict()), reloaded(torch.jit.script(index))):
        assert_same(twin.get_fields(ids), values)


@main_kinds
def test_fields_are_saved(kind, device, tmp_path):
    index = labelled(kind, device)
    torch.save(index.state_dict(), tmp_path / "state")
    torch.save(index, tmp_path / "module")
    loaded = type(index)(**index._settings() | {"fields": dict(reversed(FIELDS.items()))})
    loaded.to(device).load_state_dict(index.state_dict())
    with torch.serialization.safe_globals([type(index)]):
        unpickled = torch.load(tmp_path / "module", weights_only=True)
    for twin in (
        loaded,
        unpickled,
        from_state_dict(torch.load(tmp_path / "state", weights_only=True, mmap=True)),
        pickle.loads(pickle.dumps(index)),
        copy.deepcopy(index).half(),
    ):
        assert twin.fields == FIELDS
        assert_same(twin.get_fields(IDS), field_values(IDS))
        twin.set_fields(IDS, {"shop": -1})
        assert (twin.get_fields(IDS)["shop"] == -1).all()
    assert_same(index.get_fields(IDS), field_values(IDS))


def test_a_state_with_other_fields_is_refused(device):
    index, plain = labelled("flat", device), filled("flat", device)
    state = index.state_dict()
    with pytest.raises(
        RuntimeError, match=r"it has fields=\{\}, but this module has fields=\{'shop"
    ):
        index.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match=r"it has fields=\{'shop.* this module has fields=\{\}"):
        plain.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="field_price is missing"):
        index.load_state_dict({key: x for key, x in state.items() if key != "field_price"})
    assert_same(index.state_dict(), state)
    assert from_state_dict(plain.state_dict()).fields == {}


def test_a_script_has_fields_of_its_own(device):
    index, new = labelled("ivf", device), torch.tensor([1, 2])
    for script in (torch.jit.script(index), reloaded(torch.jit.script(index))):
        script.set_fields(IDS[:2], {"price": torch.tensor([7, 8])})
        script.add(vectors(2, 3), new, fields=field_values(new))
        assert script.get_fields(IDS[:2])["price"].tolist() == [7, 8]
        assert_same(script.get_fields(new), field_values(new))
        with pytest.raises(torch.jit.Error, match="'shop' is missing"):
            script.add(vectors(2, 3))
        with pytest.raises(torch.jit.Error, match=r"'shop' has the value 0\.5"):
            script.set_fields(new, {"shop": torch.tensor(0.5)})
    assert_same(index.get_fields(IDS), field_values(IDS))


def test_an_index_made_on_the_meta_device_keeps_its_fields(device):
    with torch.device("meta"):
        index = IVFSQIndex(DIM, 4, fields=FIELDS)
    index.to_empty(device=device).fit(vectors(50, 0))
    index.add(vectors(300, 1), IDS, fields=field_values(IDS))
    assert_same(index.get_fields(IDS), field_values(IDS))


@pytest.mark.parametrize("recall", [0.5, 1])
def test_build_index_declares_the_fields_that_it_is_given(recall, device):
    values = field_values(IDS)
    given = {
        "shop": values["shop"].byte(),
        "price": values["price"].tolist(),
        "tags": values["tags"].numpy(),
    }
    limit = DIM + 4 if recall < 1 else None
    index = build_index(
        vectors(300, 1, device), recall=recall, bytes_per_vector=limit, ids=IDS, fields=given
    )
    assert (index.fields, isinstance(index, FlatIndex)) == (FIELDS, recall == 1)
    assert_same(index.get_fields(IDS), values)
    with pytest.raises(ValueError, match=r"'shop' must have shape \[300\]"):
        build_index(vectors(300, 1, device), fields={"shop": [1, 2]})
