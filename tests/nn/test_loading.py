"""States as training code changes them on their way: cast, extended, mapped from a file."""

import copy
from typing import Annotated

import pytest
import safetensors.torch
import torch

from leaks import with_peak
from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    every_kind,
    every_module,
    filled,
    module_and_input,
    vectors,
)
from torchpq.nn import FlatIndex, HammingIndex, PQEmbedding, PQIndex, from_state_dict
from torchpq.nn._state import format as state_format
from torchpq.nn._state import module as state_module
from torchpq.nn._state.settings import Size, integer


def blank(module, device="cpu"):
    return type(module)(**module._settings()).to(device).train(module.training)


@every_module
@pytest.mark.parametrize("assign", [False, True])
def test_an_extra_key_changes_nothing_unless_pytorch_would_load(kind, assign, device):
    module, x = module_and_input(kind, device)
    state, target = module.state_dict() | {"extra": torch.ones(1)}, blank(module, device)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"extra"'):
        target.load_state_dict(state, assign=assign)
    assert_same(target.state_dict(), before)
    assert target.load_state_dict(state, False, assign).unexpected_keys == ["extra"]
    assert_same(target(x), module(x))
    model = torch.nn.Sequential(blank(module, device))
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0.extra"'):
        model.load_state_dict({f"0.{key}": value for key, value in state.items()})
    assert_same(model(x), module(x))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("quantizer", "codebook"),
        ("embedding", "padding"),
        ("shortlist", "offset"),
        ("hamming", "center"),
    ],
)
def test_nan_is_refused_by_name_in_every_module(kind, name, device):
    module, _ = module_and_input(kind, device)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=f"{name} must be finite"):
        module.load_state_dict(before | {name: before[name] * torch.nan})
    assert_same(module.state_dict(), before)


def test_a_shortlists_own_weights_load_as_a_linear_layers_do():
    layer, _ = module_and_input("shortlist")
    state = copy.deepcopy(layer.state_dict())
    state["bias"][0] = -torch.inf
    del state["weight"]  # as a tied one is, in a safetensors file
    assert layer.load_state_dict(state, strict=False).missing_keys == ["weight"]
    assert layer.bias[0] == -torch.inf


@every_module
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_state_cast_to_half_precision_loads_rounded(kind, dtype, device):
    module, x = module_and_input(kind, device)
    state = torch.nn.Sequential(module).state_dict()
    cast = {key: t.to(dtype) if t.is_floating_point() else t for key, t in state.items()}
    rounded = {key: t.to(state[key].dtype) for key, t in cast.items()}
    model = torch.nn.Sequential(blank(module, device))
    model.load_state_dict(cast)
    assert_same(model.state_dict(), rounded)
    if kind in MAKERS:
        assert_same(from_state_dict(cast, "0.")(x), model(x))


def test_the_largest_float16_survives_bfloat16():
    index = FlatIndex(2, dtype=torch.float16)
    index.add(torch.tensor([[65504.0, -65504]]))
    state = index.state_dict()
    index.load_state_dict(state | {"points": state["points"].bfloat16()})
    assert_same(index.state_dict(), state)


@pytest.mark.parametrize(
    ("kind", "name", "value"), [("ivf-rotate-refine", "refine", 7), ("quantizer", "commitment", 2)]
)
def test_a_changed_setting_comes_from_the_state(kind, name, value, device):
    module, x = module_and_input(kind, device)
    target = blank(module, device)
    setattr(module, name, value)
    target.load_state_dict(module.state_dict())
    assert getattr(target, name) == value
    assert_same(target(x), module(x))


def test_refine_cannot_be_turned_off_by_a_state():
    with pytest.raises(RuntimeError, match="refine=0, but this module has refine=2"):
        PQIndex(DIM, 4, refine=2).load_state_dict(PQIndex(DIM, 4).state_dict())


def test_the_number_of_embeddings_comes_from_the_state(device):
    module, x = module_and_input("embedding", device)
    target = PQEmbedding(7, DIM, 4, 3, padding_idx=1).to(device)
    with pytest.raises(RuntimeError, match=r"codes must be .*\[1000000000000, 2\]"):
        target.load_state_dict(module.state_dict() | {"num_embeddings": torch.tensor(10**12)})
    assert (target.num_embeddings, len(target.codes)) == (7, 7)
    target.load_state_dict(module.state_dict())
    assert target.num_embeddings == 40
    assert_same((target.weight, target(x)), (module.weight, module(x)))


def test_a_setting_that_an_older_state_lacks_takes_its_default(monkeypatch):
    monkeypatch.setattr(state_module, "KINDS", {})
    version = state_format.VERSION

    @state_module.public
    class Later(state_module.Module):
        def __init__(self, dim: Size, lanes: Annotated[int, integer(1, since=version + 1)] = 3):
            super().__init__(locals())

    older = Later(4).state_dict()
    del older["lanes"]
    Later(4).load_state_dict(older)
    with pytest.raises(RuntimeError, match="lanes=3, but this module has lanes=5"):
        Later(4, 5).load_state_dict(older)
    monkeypatch.setattr(state_format, "VERSION", version + 1)
    with pytest.raises(RuntimeError, match="lanes is missing"):
        Later(4).load_state_dict(older | {"format_version": torch.tensor(version + 1)})


def mapped_by_torch(state, path):
    torch.save(state, path)
    return torch.load(path, mmap=True, weights_only=True)


def mapped_by_safetensors(state, path):
    safetensors.torch.save_file(state, path)
    return safetensors.torch.load_file(path)


def addresses(tensors):
    return {tensor.data_ptr() for tensor in tensors}


CHANGES = {
    "add": lambda index: index.add(vectors(50, 3)),
    "remove": lambda index: index.remove(torch.arange(100)),
    "replace": lambda index: index.add(vectors(1, 3), [3], replace=True),
}


@every_kind
@pytest.mark.parametrize("mapped", [mapped_by_torch, mapped_by_safetensors])
@pytest.mark.parametrize("change", CHANGES)
def test_mapped_rows_are_not_copied_until_the_first_change(kind, mapped, change, tmp_path):
    original, queries = filled(kind), vectors(3, 2)
    state = mapped(original.state_dict(), tmp_path / "index")
    before, index = copy.deepcopy(state), from_state_dict(state)
    rows = addresses(state[name] for name in ("codes", "ids", "vectors") if name in state)
    assert rows <= addresses(index.buffers())
    for twin in (index, copy.deepcopy(index)):
        assert_searches_right(twin, queries, 400)  # with empty slots
        assert_searches_right(twin, queries, 5, torch.arange(9), torch.tensor([3]))
        assert not twin.reconstruct([-1]).any()
    assert_same(CHANGES[change](index), CHANGES[change](original))
    assert not rows & addresses(index.buffers())
    assert_searches_right(index, queries, 400)
    assert index.ntotal == original.ntotal
    assert_same(state, before)


def test_opening_a_mapped_state_takes_little_memory(tmp_path):
    index = HammingIndex(1024)
    index.add(torch.randint(256, (400_000, 128), dtype=torch.uint8))
    state = mapped_by_torch(index.state_dict(), tmp_path / "index")
    from_state_dict(HammingIndex(8).state_dict())
    assert with_peak(lambda: from_state_dict(state), "cpu")[1] < state["codes"].nbytes / 5


@pytest.mark.parametrize("kind", ["flat", "embedding"])
def test_a_mapped_module_may_be_saved_over_its_file(kind, tmp_path):
    module, x = module_and_input(kind)
    opened = from_state_dict(mapped_by_torch(module.state_dict(), tmp_path / "file"))
    torch.save({"first": torch.ones(3000), "state": opened.state_dict()}, tmp_path / "file")
    assert_same(opened(x), module(x))
    assert_same(torch.load(tmp_path / "file")["state"], module.state_dict())


def test_a_state_in_memory_is_copied(tmp_path):
    torch.save(filled("flat").state_dict(), tmp_path / "file")
    for state in (filled("flat").state_dict(), torch.load(tmp_path / "file")):
        assert not addresses([state["codes"], state["ids"]]) & addresses(
            from_state_dict(state).buffers()
        )


def test_a_refused_state_leaves_a_subclasss_children_alone():
    index, other = PQIndex(DIM, 4), PQIndex(DIM, 4)
    index.mix, other.mix = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    before = copy.deepcopy(index.state_dict())
    with pytest.raises(RuntimeError, match="Unexpected"):
        index.load_state_dict(other.state_dict() | {"extra": torch.ones(1)})
    assert_same(index.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "name"), [("flat", "center"), ("hamming", "centroids"), ("hamming", "codebook")]
)
def test_a_name_that_another_kind_uses_is_the_users_own(kind, name):
    index, plain, x = filled(kind), filled(kind), vectors(5, 2)
    setattr(index, name, torch.ones(DIM).half())
    assert_same(
        (index.add(x), index(x), index.state_dict()), (plain.add(x), plain(x), plain.state_dict())
    )
