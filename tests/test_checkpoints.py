"""torch.distributed.checkpoint, under every wrapper and in real processes.

Starting processes is slow, so each set of ranks runs several scenarios.
"""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from nn.helpers import (
    DIM,
    FIELDS,
    assert_same,
    every_module,
    field_values,
    module_and_input,
    vectors,
)
from ranks import run_ranks, serve_rank
from torchpq.distributed import ShardedIndex, exclude_index_buffers, load, save
from torchpq.nn import (
    HammingIndex,
    IVFPQIndex,
    PQEmbedding,
    PQIndex,
    ProductQuantizer,
    ShortlistLinear,
)

BACKENDS = [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.cuda)]


class Model(nn.Module):
    """One of each module. Unless `is_filled`, as a constructor would leave them."""

    def __init__(self, device, is_filled=True):
        super().__init__()
        torch.manual_seed(int(is_filled))
        self.encoder, self.unused = nn.Linear(DIM, DIM), nn.Linear(2, 2)
        self.table, self.head = (
            PQEmbedding(40, DIM, 4, 3, padding_idx=1),
            ShortlistLinear(DIM, 40, k=6),
        )
        self.quantizer = ProductQuantizer(DIM, 4, 4, rotate=True)
        self.memory, self.binary = (
            IVFPQIndex(DIM, 8, 4, 4, rotate=True),
            HammingIndex(DIM, refine=2),
        )
        if is_filled:
            self.table = PQEmbedding.from_embedding(nn.Embedding(40, DIM, 1), 4, 3)
            self.head = ShortlistLinear.from_linear(nn.Linear(DIM, 40), k=5)
            self.head.include = torch.tensor([3, 30])
            self.quantizer.fit(vectors(100, 0))
            for index in (self.memory, self.binary):
                index.fit(vectors(400, 0)).add(vectors(300, 1))
            self.memory.nprobe = 3
        self.to(device)

    def forward(self, tokens):
        x, _, loss = self.quantizer(self.encoder(self.table(tokens)))
        scores = [self.memory(x)[0], self.binary(x)[0], self.head.shortlist(x)[0]]
        return loss + sum(part.float().mean() for part in scores)


def under_ddp(model):
    exclude_index_buffers(model)
    return DistributedDataParallel(model, find_unused_parameters=True)


def under_fsdp(model, **options):
    mesh = init_device_mesh(model.encoder.weight.device.type, (dist.get_world_size(),))
    fully_shard(model.table, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, ignored_params=set(model.memory.parameters()), **options)


def compiled(model):
    return torch.compile(model, backend="eager")


def step(model, optimizer, device):
    optimizer.zero_grad()
    loss = model(torch.arange(20, device=device))
    loss.backward()
    optimizer.step()
    return loss.detach()


def whole_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@every_module
@pytest.mark.parametrize(
    "wrap", [lambda x: x, compiled, checkpoint_wrapper], ids=["plain", "compiled", "recomputed"]
)
@pytest.mark.parametrize("is_full", [False, True])
def test_pytorchs_own_calls_load_an_empty_module(kind, wrap, is_full, device):
    module, x = module_and_input(kind, device)
    # PyTorch finds a full state's device from a weight, and a FlatIndex has none.
    rest = [nn.PReLU(device=device)] if kind == "points-cosine" else []
    state = get_model_state_dict(wrap(nn.Sequential(module, *rest)))
    assert_same(dict(state), dict(nn.Sequential(module, *rest).state_dict()))
    empty = type(module)(**module._settings()).to(device)
    options = StateDictOptions(full_state_dict=is_full)
    set_model_state_dict(wrap(nn.Sequential(wrap(empty), *rest)), state, options=options)
    assert_same(empty(x), module(x))
    assert dict(empty.named_buffers(recurse=False)).keys() <= empty._buffers.keys()


def test_a_loose_load_of_a_state_without_the_index_leaves_it_alone():
    model, options = Model("cpu"), StateDictOptions(full_state_dict=True, strict=False)
    before = copy.deepcopy(model.state_dict())
    set_model_state_dict(model, {"encoder.bias": model.encoder.bias.detach()}, options=options)
    assert_same(model.state_dict(), before)


def test_one_process_needs_no_group(device, tmp_path):
    model, empty = Model(device), Model(device, False)
    save(compiled(model), tmp_path / "model")
    load(empty, tmp_path / "model")
    assert_same(empty.state_dict(), model.state_dict())
    save(PQIndex(DIM, 4, k=3), tmp_path / "alone")
    load(index := PQIndex(DIM, 4), tmp_path / "alone")
    assert (index.k, index.ntotal) == (3, 0)


def test_a_failed_load_is_named_and_leaves_the_modules_alone(tmp_path):
    save(Model("cpu"), tmp_path)
    model = Model("cpu", False)
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(FileNotFoundError):
        load(model, tmp_path / "absent")
    for name, other, message in [
        ("binary", HammingIndex(DIM), "binary cannot be loaded(.|\n)*refine=2"),
        ("encoder", nn.Linear(3, 3), "encoder"),
        ("more", PQIndex(DIM, 4), "more cannot be loaded(.|\n)*Missing"),
    ]:
        twin = copy.deepcopy(model)
        twin.add_module(name, other)
        with pytest.raises(RuntimeError, match=message):
            load(twin, tmp_path)
        assert (twin.memory.ntotal, twin.memory.codebook.any().item()) == (0, False)
    with pytest.raises(RuntimeError, match="saved with no optimizer"):
        load(model, tmp_path, optimizer=optimizer)
    assert_same(model.state_dict(), before)


class Noting(PQIndex):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_subclasss_extra_state_comes_back(tmp_path):
    index, empty = Noting(DIM, 4), Noting(DIM, 4)
    index.note = {"steps": [1, 2], "last": [{"loss": torch.ones(2)}]}
    save(nn.Sequential(index), tmp_path)
    load(nn.Sequential(empty), tmp_path)
    assert_same(empty.note, index.note)


def test_an_optimizer_gets_the_saved_state_whatever_it_has(tmp_path):
    def with_optimizer():
        model = Model("cpu")
        return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad])

    model, optimizer = with_optimizer()
    save(model, tmp_path / "fresh", optimizer=optimizer)
    assert not optimizer.state
    step(model, optimizer, "cpu")
    save(model, tmp_path / "stepped", optimizer=optimizer)
    other, theirs = with_optimizer()
    other(torch.arange(3)).backward()
    load(other, tmp_path / "stepped", optimizer=theirs)
    assert_same(theirs.state[other.encoder.weight], optimizer.state[model.encoder.weight])
    load(other, tmp_path / "fresh", optimizer=theirs)
    assert not any(theirs.state.values())


def training_resumes_under_any_wrapper(device, folder):
    wrappers = [under_ddp, under_fsdp, lambda model: compiled(under_ddp(model))]
    for number, wrap in enumerate(wrappers):
        model = wrap(Model(device))
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
        step(model, optimizer, device)
        save(model, f"{folder}/{number}", optimizer=optimizer)
        state = copy.deepcopy(whole_state(model))
        losses = [step(model, optimizer, device) for _ in range(2)]
        for other in (wrap, wrappers[number - 1]):
            empty = other(Model(device, False))
            optimizer = torch.optim.Adam([p for p in empty.parameters() if p.requires_grad], 1)
            load(empty, f"{folder}/{number}", optimizer=optimizer)
            assert_same(whole_state(empty), state)
            assert_close([step(empty, optimizer, device) for _ in range(2)], losses)


def pytorchs_own_calls_work_under_any_wrapper(device):
    expected = Model(device).state_dict()
    for wrap in (under_ddp, under_fsdp):
        for options in (
            {},
            {"full_state_dict": True},
            {"full_state_dict": True, "broadcast_from_rank0": True},
        ):
            state = get_model_state_dict(wrap(Model(device)), options=StateDictOptions(**options))
            if "broadcast_from_rank0" in options and dist.get_rank() > 0:
                state = {}
            empty = wrap(Model(device, False))
            set_model_state_dict(empty, state, options=StateDictOptions(**options))
            assert_same(dict(whole_state(empty)), dict(expected))


def layers_shard_and_an_index_must_not(device):
    tokens, plain, model = torch.arange(20, device=device), Model(device), under_fsdp(Model(device))
    assert isinstance(model.table.codebook, DTensor)
    assert isinstance(model.head.weight, DTensor)
    for each in (plain, model):
        each.quantizer.fit(vectors(100, 3))
        each.head.rehash(seed=1)
        each.memory.add(vectors(5, 3))
    assert_close(model(tokens), plain(tokens))
    halved = under_fsdp(Model(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert halved(tokens).isfinite()

    wrong = fully_shard(Model(device), mesh=init_device_mesh(device, (dist.get_world_size(),)))
    for call in (lambda: wrong.memory.add(vectors(1, 3)), lambda: wrong(tokens)):
        with pytest.raises(RuntimeError, match=r"codebook was sharded.*ignored_params"):
            call()


def an_index_that_differs_between_ranks_is_refused(device, folder):
    model = Model(device)
    model.binary.add(vectors(1, 3 + dist.get_rank()))
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="index 'binary' differs between ranks 0 and 1"):
            save(model, f"{folder}/refused")
        assert not Path(folder, "refused").exists()


def every_scenario(device, folder):
    training_resumes_under_any_wrapper(device, folder)
    pytorchs_own_calls_work_under_any_wrapper(device)
    layers_shard_and_an_index_must_not(device)
    an_index_that_differs_between_ranks_is_refused(device, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("backend_name", "ranks"), BACKENDS)
def test_wrapped_models(backend_name, ranks, tmp_path):
    run_ranks(every_scenario, ranks, backend_name, tmp_path)


def indexes(device, wrap=lambda index: index):
    made = {
        "lists": IVFPQIndex(DIM, 8, 6, 4, nprobe=3, refine=2, fields=FIELDS),
        "flat": PQIndex(DIM, 6, 4),
        "empty": HammingIndex(DIM),
    }
    return nn.ModuleDict({name: wrap(index.to(device)) for name, index in made.items()})


def fill(model, rows, total):
    """`flat` gets two rows in all, so that some ranks end up with none."""
    for name, count in (("lists", total), ("flat", 2)):
        index, own = model[name], rows[rows < count]
        getattr(index, "index", index).fit(vectors(400, 0))
        index.add(
            vectors(total, 1)[own],
            own * 3,
            fields=field_values(own) if index is model["lists"] else None,
        )
    model["lists"].remove([3 * (total - 1)])
    return model


def assert_whole(model, device):
    whole, queries = fill(indexes(device), torch.arange(300), 300), vectors(9, 2, device)
    for name, index in model.items():
        assert index.ntotal == whole[name].ntotal
        assert_close(index(queries, 7), whole[name](queries, 7))
    assert_same(model["lists"].get_fields(torch.arange(299) * 3), field_values(torch.arange(299)))
    assert model["lists"].add(queries[:1], fields=dict.fromkeys(FIELDS, 0)).item() == 898 + (
        dist.get_rank() if dist.is_initialized() else 0
    )


def save_shards(device, folder):
    mine = torch.arange(300).tensor_split([70] * (dist.get_world_size() - 1))[dist.get_rank()]
    model, empty = fill(indexes(device, ShardedIndex), mine, 300), indexes(device, ShardedIndex)
    save(model, folder)
    load(empty, folder)
    assert_same(empty.state_dict(), model.state_dict())


def load_shards(device, folder):
    load(model := indexes(device, ShardedIndex), folder)
    assert abs(model["lists"].index.ntotal - 299 / dist.get_world_size()) < 1
    assert_whole(model, device)
    wrong = indexes(device, ShardedIndex)
    if dist.get_rank() == dist.get_world_size() - 1:
        wrong["empty"] = ShardedIndex(HammingIndex(DIM + 1).to(device))
    with pytest.raises(RuntimeError, match=r"empty\.index cannot be loaded"):
        load(wrong, folder)
    assert wrong["lists"].ntotal == 0


@pytest.mark.slow
def test_shards_saved_by_two_ranks_load_under_three_and_one(device, tmp_path):
    run_ranks(save_shards, 2, "gloo", tmp_path)
    if device == "cpu":
        run_ranks(load_shards, 3, "gloo", tmp_path)
        run_ranks(load_shards, 1, "gloo", tmp_path)
        load(unsharded := indexes(device), tmp_path)
        assert_whole(unsharded, device)
    else:
        run_ranks(load_shards, 1, "nccl", tmp_path)


@pytest.mark.slow
def test_an_unsharded_index_loads_into_shards(tmp_path):
    save(fill(indexes("cpu"), torch.arange(300), 300), tmp_path)
    run_ranks(load_shards, 2, "gloo", tmp_path)


def test_importing_torchpq_leaves_the_optional_packages_alone():
    unwanted = {"transformers", "faiss", "torch.distributed.checkpoint", "torch._dynamo"}
    script = "import copy, sys, torchpq; copy.deepcopy(torchpq.nn.PQIndex(4, 2, rotate=True))"
    script += f"; print(*{unwanted} & sys.modules.keys())"
    root = Path(__file__).parents[1]
    assert not subprocess.check_output([sys.executable, "-c", script], cwd=root).split()


if __name__ == "__main__":
    serve_rank(globals())
