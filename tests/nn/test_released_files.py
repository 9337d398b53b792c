"""What users saved with a release opens for good. Never regenerate these files."""

import io
from pathlib import Path

import pytest
import torch

import torchpq
from nn.helpers import assert_same, assert_searches_right, decoded_rows, refining_rows, vectors
from torchpq.distributed import ShardedIndex
from torchpq.nn import from_state_dict

CHECKPOINTS = Path(__file__).with_name("checkpoints")
RELEASED = [
    "HammingIndex", "IVFPQIndex", "PQIndex", "PQEmbedding", "ProductQuantizer", "ShortlistLinear",
]  # fmt: skip
SINCE_VERSION_2 = ["FlatIndex", "IVFFlatIndex", "IVFSQIndex", "SQIndex", "VectorQuantizer"]
every_class = pytest.mark.parametrize("name", RELEASED)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def unpickled(name, device):
    return torch.load(CHECKPOINTS / f"{name}.v1.pickle.pt", device, weights_only=False)


def corrected(stored, state):
    """The saved answer, but that a cosine is divided by the length of the stored vector."""
    if "metric" not in state or bytes(state["metric"].tolist()) != b"cosine":
        return stored["output"]
    scores, ids = stored["output"]
    rows = (ids[..., None] == state["ids"]).byte().argmax(-1)
    return scores / state["vectors"][rows].float().norm(dim=-1), ids


def saved_again(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_every_class_has_files():
    assert {name for name in torchpq.nn.__all__ if name[0].isupper()} == {
        *RELEASED,
        *SINCE_VERSION_2,
        "KVCodec",
    }


@pytest.mark.parametrize("name", [*RELEASED[:3], *SINCE_VERSION_2])
def test_the_files_of_version_2_open(name, device):
    stored = torch.load(CHECKPOINTS / f"{name}.v2.pickle.pt", device, weights_only=False)
    script = torch.jit.load(str(CHECKPOINTS / f"{name}.v2.script.pt"), device)
    assert type(stored["module"]).__name__ == name
    for module in (stored["module"], from_state_dict(stored["state"]), script):
        torch.testing.assert_close(module(stored["input"]), stored["output"])


def test_the_files_of_a_kv_codec_open(device):
    stored = torch.load(CHECKPOINTS / "KVCodec.v2.pickle.pt", device, weights_only=False)
    script = torch.jit.load(str(CHECKPOINTS / "KVCodec.v2.script.pt"), device)
    keys, values, queries, *bounds = stored["input"]
    for module in (stored["module"], from_state_dict(stored["state"]), script):
        codes = module.encode(0, keys, values)
        assert_same(codes, stored["codes"])
        torch.testing.assert_close(module(0, queries, *codes, *bounds), stored["output"])


def test_the_files_of_an_index_with_fields_open(device):
    stored = torch.load(CHECKPOINTS / "Fields.v2.pickle.pt", device, weights_only=False)
    script = torch.jit.load(str(CHECKPOINTS / "Fields.v2.script.pt"), device)
    queries, filters = stored["input"], stored["filters"]
    for module in (stored["module"], from_state_dict(stored["state"]), script):
        torch.testing.assert_close(module(queries, **filters), stored["output"])
        torch.testing.assert_close(module.range_search(queries, 40.0, **filters), stored["range"])
        assert_same(module.get_fields(stored["output"][1]), stored["fields"])


@every_class
def test_states_open_and_answer_as_corrected(name, device):
    stored = torch.load(CHECKPOINTS / f"{name}.v1.pt", device, weights_only=True)
    module = from_state_dict(stored["state"])
    assert type(module).__name__ == name
    torch.testing.assert_close(module(stored["input"]), corrected(stored, stored["state"]))


def test_a_cosine_state_without_refine_gets_the_true_cosine(device):
    stored = torch.load(CHECKPOINTS / "IVFPQIndex.v1.pt", device, weights_only=True)
    state, queries = stored["state"] | {"refine": torch.tensor(0)}, stored["input"]
    del state["vectors"]
    scores, ids = from_state_dict(state)(queries)
    found = decoded_rows(state)[(ids[..., None] == state["ids"]).byte().argmax(-1)]
    assert (found.norm(dim=-1) - 1).abs().max() > 0.05
    torch.testing.assert_close(scores, torch.cosine_similarity(queries[:, None], found, -1).float())


def mapped(state, folder):
    torch.save(state, folder / "state")
    state = torch.load(folder / "state", mmap=True)
    index = from_state_dict(state)
    assert state["vectors"].data_ptr() in {x.data_ptr() for x in index.buffers()}
    return index


def over_another_fit(state, folder):
    index = from_state_dict(state)
    index.reset()
    assert index.fit(vectors(100, 0) + 3).vector_center.any()
    index.load_state_dict(state)
    return index


def through_a_checkpoint(state, folder):
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": state}, checkpoint_id=folder, no_dist=True)
    index = from_state_dict(state)
    index.reset()
    torchpq.distributed.load(index, folder)
    return index


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("opened", [mapped, over_another_fit, through_a_checkpoint])
@pytest.mark.parametrize("name", ["HammingIndex", "IVFPQIndex"])
def test_version_1_refines_by_its_vectors_as_they_were_stored(name, opened, tmp_path):
    stored = unpickled(name, "cpu")
    index = opened(stored["state"], tmp_path)
    torch.testing.assert_close(index(stored["input"]), corrected(stored, stored["state"]))
    assert_same(refining_rows(index.state_dict()), stored["state"]["vectors"].double())
    index.add(vectors(20, 1) * 1e6)
    assert index.remove(stored["output"][1][0]) == 4
    assert index.reconstruct(210, refined=True).isfinite().all()


@every_class
def test_scripts_open_and_answer_as_they_did(name, device):
    files = {"case.pt": ""}
    script = torch.jit.load(str(CHECKPOINTS / f"{name}.v1.script.pt"), device, files)
    case = torch.load(io.BytesIO(files["case.pt"]), device, weights_only=True)
    torch.testing.assert_close(script(case["input"]), case["output"])
    if name.endswith("Index"):
        before = script.ntotal
        assert script.add(vectors(2, 1)).tolist() == [201, 202]
        assert (script.remove(torch.tensor([201])), script.ntotal) == (1, before + 1)


@every_class
def test_pickles_open_as_whole_modules(name, device):
    stored = unpickled(name, device)
    module, x = stored["module"], stored["input"]
    assert type(module) is getattr(torchpq.nn, name)
    assert_same(module.state_dict(), from_state_dict(stored["state"]).state_dict())
    assert vars(module).keys() == vars(from_state_dict(stored["state"])).keys()
    for twin in (module, saved_again(module), torch.jit.script(module)):
        torch.testing.assert_close(twin(x), corrected(stored, stored["state"]))


@pytest.mark.parametrize("name", RELEASED[:3])
def test_a_pickled_index_can_be_changed_and_saved(name, device):
    stored = unpickled(name, device)
    index, queries, found = stored["module"], stored["input"], stored["output"][1][0]
    assert index.remove(found) == len(found)
    assert index.add(vectors(100, 1))[0] == 201
    index.k = 7
    expected = assert_searches_right(index, queries)
    assert_same(saved_again(index)(queries), expected)
    assert_same(from_state_dict(index.state_dict())(queries), expected)


def test_a_pickled_sharded_index_opens(device):
    stored = unpickled("ShardedIndex", device)
    sharded = saved_again(stored["module"])
    assert (type(sharded), sharded.group, sharded.nprobe) == (ShardedIndex, None, 3)
    expected = corrected(stored, sharded.index.state_dict())
    torch.testing.assert_close(sharded.index(stored["input"]), expected)


@every_class
def test_pickles_open_under_weights_only(name):
    with torch.serialization.safe_globals([getattr(torchpq.nn, name)]):
        stored = torch.load(CHECKPOINTS / f"{name}.v1.pickle.pt", weights_only=True)
    torch.testing.assert_close(
        stored["module"](stored["input"]), corrected(stored, stored["state"])
    )


def test_a_pickled_exclusion_from_ddp_asks_to_be_renewed():
    with pytest.warns(UserWarning, match="call exclude_index_buffers"):
        assert unpickled("Excluded", "cpu")[0].ntotal == 4
