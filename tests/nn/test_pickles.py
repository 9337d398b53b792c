"""Whole modules through pickle, deepcopy and a queue to another process."""

import copy
import io
import pickle
import pickletools
import threading

import pytest
import torch
from torch import nn

from nn.helpers import DIM, assert_same, every_module, filled, module_and_input, vectors
from torchpq.nn import PQIndex, ShortlistLinear

pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")


def through_torch(module, **options):
    file = io.BytesIO()
    torch.save(module, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch": through_torch,
    "legacy": lambda module: through_torch(module, _use_new_zipfile_serialization=False),
}
every_way = pytest.mark.parametrize("copied", WAYS.values(), ids=WAYS)


@every_module
@every_way
def test_a_copy_answers_the_same(kind, copied, device):
    module, x = module_and_input(kind, device)
    twin = copied(module)
    assert_same((twin(x), twin.state_dict()), (module(x), module.state_dict()))
    assert repr(twin).partition("size=")[0] == repr(module).partition("size=")[0]


@every_module
def test_a_pickle_names_only_the_public_class(kind):
    module, _ = module_and_input(kind)
    codes = pickletools.genops(pickle.dumps(module, 2))
    named = {name for code, name, _ in codes if code.name == "GLOBAL" and "torchpq" in name}
    assert named == {f"torchpq.nn {type(module).__name__}"}


def test_a_newer_pickle_is_refused():
    attributes = filled("flat").__getstate__()
    attributes["_torchpq_state"]["format_version"] += 1
    with pytest.raises(RuntimeError, match=r"newer.*upgrade"):
        object.__new__(PQIndex).__setstate__(attributes)


class Scaled(PQIndex):
    def __init__(self, scale):
        super().__init__(DIM, 4, 4)
        self.scale, self.note, self.head = (
            nn.Parameter(torch.tensor(scale)),
            "mine",
            nn.Linear(2, 2),
        )
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.lock = threading.Lock()

    def __getstate__(self):
        return super().__getstate__() | {"lock": None}


class Bare(PQIndex):
    def __getstate__(self):
        return self.__dict__.copy()


class Restoring(PQIndex):
    def __setstate__(self, state):
        self.__dict__.update(state, is_restored=True)


def negated(module, inputs, outputs):
    return -outputs[0], outputs[1]


@every_way
def test_a_copy_keeps_ties_flags_hooks_and_a_subclass(copied):
    table, linear = nn.Embedding(40, DIM), nn.Linear(DIM, 40)
    linear.weight = table.weight
    index = Scaled(2.0).fit(vectors(50, 0)).eval()
    index.add(vectors(50, 1))
    index.codebook.requires_grad_()
    index.register_forward_hook(negated)
    other = PQIndex(DIM, 4, 4)
    other.codebook = index.codebook
    model = nn.ModuleList([table, ShortlistLinear.from_linear(linear), index, other])
    table, head, twin, other = copied(model)
    assert head.weight is table.weight
    assert other.codebook is twin.codebook is not index.codebook
    assert (type(twin), twin.note, twin.scale.item(), twin.lock) == (Scaled, "mine", 2, None)
    assert (twin.training, head.training, twin.codebook.requires_grad) == (False, True, True)
    assert_same((twin.state_dict(), twin.scratch), (index.state_dict(), index.scratch))
    assert (twin(vectors(2, 2))[0] < 0).all()


@every_way
@pytest.mark.parametrize("kind", [Bare, Restoring])
def test_a_subclass_may_handle_its_bare_attributes(kind, copied):
    index, x = kind(DIM, 4, 4).fit(vectors(50, 0)), vectors(9, 1)
    index.add(x)
    twin = copied(index)
    assert_same((twin.ntotal, twin(x)), (9, index(x)))


def test_a_deep_copy_has_buffers_of_the_same_shapes(device):
    model = nn.Sequential(nn.Linear(2, 2), filled("ivf", device)).eval()
    averaged = torch.optim.swa_utils.AveragedModel(model)
    averaged.update_parameters(model)
    assert_same(list(averaged.module.buffers()), list(model.buffers()))
    assert not any(part.training for part in pickle.loads(pickle.dumps(model)).modules())


def test_weights_only_needs_no_more_than_the_class(tmp_path):
    torch.save(index := filled("flat"), tmp_path / "index")
    with torch.serialization.safe_globals([PQIndex]):
        assert_same(torch.load(tmp_path / "index").state_dict(), index.state_dict())


def test_a_parametrized_layer_can_be_copied():
    quantizer, x = module_and_input("quantizer")
    nn.utils.parametrizations.weight_norm(quantizer, "codebook")
    assert_same(copy.deepcopy(quantizer)(x), quantizer(x))


def change_everything(inbox, outbox, index=None):
    torch.set_num_threads(1)
    index = inbox.get() if index is None else index
    removed = index.remove(torch.arange(200))
    index.add(vectors(3, 5), [300, 303, 306], replace=True)
    count = index.ntotal
    index.reset()
    index.fit(vectors(100, 7), seed=1)
    outbox.put((removed, count))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["queue", "share_memory"])
@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine"])
def test_a_worker_that_changes_an_index_leaves_the_parents_alone(kind, how):
    index, context = filled(kind), torch.multiprocessing.get_context("fork")
    before, inbox, outbox = copy.deepcopy(index.state_dict()), context.Queue(), context.Queue()
    inherited = [index.share_memory()] if how == "share_memory" else []
    worker = context.Process(
        target=change_everything, args=(inbox, outbox, *inherited), daemon=True
    )
    worker.start()
    if how == "queue":
        inbox.put(index)
    assert outbox.get(timeout=60) == (67, 233)
    worker.join(60)
    assert_same(index.state_dict(), before)
