import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    every_kind,
    every_module,
    filled,
    fitted,
    module_and_input,
    vectors,
)
from torchpq.nn import IVFPQIndex, PQIndex, from_state_dict


def blank(module):
    return type(module)(**module._settings()).train(module.training)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@every_module
@pytest.mark.parametrize("saved", [through_torch, through_safetensors])
def test_a_state_loads_into_a_fresh_module_on_any_device(kind, saved, device):
    module, x = module_and_input(kind, device)
    state = saved(module.state_dict())
    for target in dict.fromkeys([device, "cpu"]):
        fresh = blank(module).to(target)
        fresh.load_state_dict(state)
        assert_same(fresh.state_dict(), state)
        torch.testing.assert_close(fresh(x.to(target)), module(x), check_device=False)
    assert_same(from_state_dict(state).to(device)(x), module(x))


@every_module
def test_a_module_inside_a_model(kind, device):
    module, x = module_and_input(kind, device)
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), module).state_dict()
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), blank(module))
    model.load_state_dict(state, assign=True)
    assert_same(model[1](x), module(x))
    alone = from_state_dict(state, "1.").train(module.training)
    assert_same(alone(x), module(x))
    assert [p.requires_grad for p in alone.parameters()] == [
        p.requires_grad for p in module.parameters()
    ]
    with pytest.raises(RuntimeError, match=r"pass one of \['1\.'\] as prefix"):
        from_state_dict(state)


@every_kind
def test_copies_keep_everything_and_share_nothing(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    index.remove([897])
    index.k = 7
    state, expected = index.state_dict(), index(queries)
    loaded = MAKERS[kind]().to(device)
    loaded.load_state_dict(state)
    copies = [copy.deepcopy(index), pickle.loads(pickle.dumps(index)), from_state_dict(state)]
    for twin in (*copies, loaded, copy.deepcopy(index).cpu().to(device)):
        assert_same(twin(queries), expected)
        assert twin.remove(expected[1]) > 0
        assert twin.add(vectors(1, 3)).item() == 898
        assert_searches_right(twin, queries)
        for tensor in twin._learned().values():
            tensor.zero_()
    assert_same(index(queries), expected)
    assert_same(index.state_dict(), state)


def test_ties_across_lists_fall_the_same_way_after_a_load(device):
    index, zero = filled("ivf-ip", device), torch.zeros(DIM, device=device)
    assert index._storage.starts.diff().min() < 0, "no list has moved to the reserve"
    index.nprobe = index.nlist
    assert_same(from_state_dict(index.state_dict())(zero, 300), index(zero, 300))


def test_k_and_nprobe_come_from_the_state():
    index = IVFPQIndex(DIM, 8, 4, 4, nprobe=1, k=2)
    index.load_state_dict(filled("ivf").state_dict())
    assert (index.k, index.nprobe, index.ntotal) == (10, 3, 300)


def test_an_unfitted_state_stays_unfitted():
    index = filled("ivf")
    index.load_state_dict(MAKERS["ivf"]().state_dict())
    assert index.ntotal == 0
    with pytest.raises(RuntimeError, match="not fitted"):
        index(vectors(1, 2))


@every_kind
@pytest.mark.parametrize("cast", ["half", "bfloat16", "double", "float"])
def test_casting_a_model_leaves_its_index_alone(kind, cast, device):
    index = fitted(kind, device)
    index.add(vectors(2, 1), [257, 299])
    before = {name: tensor.clone() for name, tensor in index.state_dict().items()}
    getattr(torch.nn.Sequential(index), cast)().type(torch.float16)
    assert_same(index.state_dict(), before)


@pytest.mark.parametrize("kind", ["ivf-cosine-rotate", "hamming-rotate-refine"])
def test_default_device_and_dtype_do_not_leak_in(kind, device):
    training, x = vectors(400, 0), vectors(50, 1)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            index = MAKERS[kind]().to_empty(device=device).fit(training)
            index.add(x)
            state = from_state_dict(index.state_dict()).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    expected = fitted(kind, device)
    expected.add(x)
    assert_same(state, expected.state_dict())


def test_moving_and_casting_at_once(device):
    index = filled("ivf-rotate-refine").to(device, torch.bfloat16)
    assert_same(index.state_dict(), filled("ivf-rotate-refine").state_dict())
    assert_searches_right(index, vectors(3, 2, device))


def changed(name, change):
    def damage(state):
        state[name] = change(state[name])

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed("codes", lambda t: t[1:]), r"codes must be torch.uint8 \[300, 2\].*\[299, 2\]"),
        (changed("vectors", lambda t: t.float()), "vectors must be torch.float16"),
        (changed("list_ends", lambda t: t + (t == 300)), "list_ends.*within 0 to 300"),
        (changed("list_starts", lambda t: t - (t > 0).long()), "cover each of the 300 rows once"),
        (changed("ids", lambda t: t.clamp_min(3)), "ids must be distinct"),
        (changed("ids", lambda t: t - 1), "ids must be distinct, and from 0"),
        (changed("largest_id", lambda t: t - 1), "largest_id, which is 896"),
        (changed("codebook", lambda t: t[:, 1:]), "codebook must be"),
        (changed("codebook", lambda t: t.cpu().numpy()), "codebook must be a tensor, got ndarray"),
        (changed("codebook", lambda t: t.to("meta")), "codebook must be a dense tensor.*meta"),
        (changed("codebook", torch.Tensor.to_sparse), "codebook must be a dense tensor.*sparse"),
        (changed("ids", lambda t: t.to("meta")), "ids must be a dense tensor.*meta"),
        (changed("codebook", lambda t: t / 0), "codebook must be finite"),
        (changed("centroids", lambda t: t.sqrt()), "centroids must be finite"),
        (changed("rotation", lambda t: t.double() * 1e300), "rotation must be finite"),
        (changed("centroids", lambda t: t.long()), "centroids must be torch.float32"),
        (changed("nprobe", lambda t: t * 0), "nprobe must be at least 1"),
        (changed("metric", lambda t: t.flip(0)), "metric must be"),
        (changed("format_version", lambda t: t + 1), "format_version is 3, newer.*upgrade"),
        (changed("k", lambda t: -t), "k must be at least 0"),
        (changed("fitted", lambda t: ~t), "holds 300 rows but is not fitted"),
        (lambda state: state.pop("ids"), "ids is missing"),
        (lambda state: state.pop("rotation"), "rotation is missing"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message, device):
    state = filled("ivf-rotate-refine", device).state_dict()
    damage(state)
    index = MAKERS["ivf-rotate-refine"]().to(device)
    index._set_fit(codebook=torch.randn_like(index.codebook))
    index.add(vectors(5, 3))
    before = copy.deepcopy(index.state_dict())
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=message):
            index.load_state_dict(state, strict)
    assert_same(index.state_dict(), before)
    with pytest.raises(RuntimeError, match=message):
        from_state_dict(state)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (PQIndex(DIM, 4, 4, metric="cosine"), "metric='cosine', but this module has metric='l2'"),
        (PQIndex(DIM, 2, 8), "m=2, but this module has m=4"),
        (PQIndex(DIM, 4, 4, refine=2), "refine=2"),
        (PQIndex(DIM, 4, 4, rotate=True), "rotate=True"),
        (IVFPQIndex(DIM, 8, 4, 4), "kind is IVFPQIndex, not PQIndex"),
    ],
)
def test_the_state_of_another_index_is_refused_by_name(other, message):
    with pytest.raises(RuntimeError, match=message):
        filled("flat").load_state_dict(other.state_dict())


def test_a_model_state_without_the_index_loads_loosely():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), filled("flat"))
    result = model.load_state_dict(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(), False)
    assert "1.codebook" in result.missing_keys
    assert model[1].ntotal == 300


def test_a_subclass_keeps_its_own_parameters():
    class Scaled(PQIndex):
        def __init__(self, scale):
            super().__init__(DIM, 4, 4)
            self.scale = torch.nn.Parameter(torch.tensor(scale))

    index = Scaled(1.0)
    index.load_state_dict(Scaled(2.0).state_dict())
    assert index.half().scale == 2
    assert index.scale.dtype == torch.float16


@pytest.mark.parametrize("changed", [0, 1])
def test_a_shallow_copy_and_its_original_change_apart(changed, device):
    index, queries = filled("ivf", device), vectors(5, 2, device)
    pair, expected = (index, copy.copy(index)), index(queries)
    pair[changed].remove(expected[1])
    pair[changed].add(queries)
    assert_same(pair[1 - changed](queries), expected)
    assert_searches_right(pair[changed], queries)
