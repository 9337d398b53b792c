import copy
import itertools
import math
import os
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._python_dispatch import TorchDispatchMode

import torchpq
from leaks import assert_no_leak, with_peak
from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    filled,
    fitted,
    main_kinds,
    module_and_input,
    vectors,
)
from torchpq import _inputs
from torchpq.nn import (
    HammingIndex,
    IVFPQIndex,
    PQEmbedding,
    PQIndex,
    ProductQuantizer,
    ShortlistLinear,
    from_state_dict,
)


class Interrupt(TorchDispatchMode):
    """Raises KeyboardInterrupt just after the given number of ops."""

    def __init__(self, ops):
        super().__init__()
        self.left = ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt
        return result


def tensors_of(module):
    return dict(module.named_buffers()) | dict(module.named_parameters())


def assert_all_or_nothing(index, change, stride=1):
    before = {name: tensor.clone() for name, tensor in tensors_of(index).items()}
    state = {name: tensor.clone() for name, tensor in index.state_dict().items()}
    for ops in itertools.count(1, stride):
        try:
            with Interrupt(ops):
                change(index)
        except KeyboardInterrupt:
            assert all(torch.equal(tensors_of(index)[name], before[name]) for name in before)
            assert all(torch.equal(now, state[name]) for name, now in index.state_dict().items())
        else:
            assert ops > 1
            return


def remove_then_add(index):
    with index._editing():
        index.remove([0, 3])
        index.add(vectors(2, 5))


CHANGES = {
    "two in one": remove_then_add,
    "add a few": lambda index: index.add(vectors(3, 5)),
    "add one": lambda index: index.add(vectors(1, 5)[0]),
    "replace and grow": lambda index: index.add(vectors(400, 5), torch.arange(400), True),
    "remove": lambda index: index.remove(torch.arange(100)),
    "reset": lambda index: index.reset(),
}


@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_interrupted_at_any_op_is_undone(kind, change):
    index, undisturbed = filled(kind), filled(kind)
    assert_all_or_nothing(index, CHANGES[change])
    CHANGES[change](undisturbed)
    assert_same(index.state_dict(), undisturbed.state_dict())


def test_an_interrupted_move_to_the_reserve_is_undone():
    index = fitted("ivf-ip")
    index.add(vectors(1000, 1))
    assert_all_or_nothing(index, lambda index: index.add(vectors(1, 5).expand(20, -1)))
    assert index._storage.starts.diff().min() < 0, "no list has moved to the reserve"
    assert_searches_right(index, vectors(3, 5), 30)


@pytest.mark.parametrize("kind", ["ivf", "hamming-rotate-refine"])
def test_an_interrupted_fit_is_undone(kind):
    assert_all_or_nothing(fitted(kind), lambda index: index.fit(vectors(40, 7), seed=1))


def test_an_interrupted_load_is_undone():
    state = filled("ivf").state_dict()
    index = MAKERS["ivf"]().fit(vectors(40, 7))
    index.add(vectors(5, 7))
    assert_all_or_nothing(index, lambda index: index.load_state_dict(state))
    assert_same(index.state_dict(), state)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["add", "fit"])
def test_running_out_of_gpu_memory_changes_nothing(method):
    index = (filled if method == "add" else fitted)("ivf-rotate-refine", "cuda")
    x = vectors(1, 5).expand(20_000_000, -1)
    before = copy.deepcopy(index.state_dict())
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**26
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(RuntimeError, match="out of memory"):
            getattr(index, method)(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(index.state_dict(), before)
    assert_searches_right(index, vectors(3, 2, "cuda"))


@main_kinds
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e300])
def test_a_row_that_is_not_finite_is_named_and_loses_nothing(kind, value, device, monkeypatch):
    monkeypatch.setattr(_inputs, "chunk_rows", lambda *_: 16)
    index, x = filled(kind, device), vectors(70, 5).double()
    before = index.state_dict()
    x[37, 2] = x[45, 0] = value
    with pytest.raises(ValueError, match="row 37 of x is not finite"):
        index.add(x, torch.arange(70), replace=True)
    with pytest.raises(ValueError, match="row 37 of x is not finite"):
        fitted(kind, device).fit(x)
    assert_same(index.state_dict(), before)


@pytest.mark.parametrize(
    "module", [PQIndex(DIM, 4), IVFPQIndex(DIM, 2, 4), ProductQuantizer(DIM, 4)]
)
def test_too_few_training_rows(module, device):
    with pytest.raises(ValueError, match="at least 256 rows for bits=8, but x has 100"):
        module.to(device).fit(vectors(100, 0))
    with pytest.raises(RuntimeError, match=r"not fitted; call fit"):
        module(vectors(1, 0, device))


@main_kinds
def test_a_request_that_cannot_fit_is_refused(kind, device):
    index, queries = filled(kind, device), vectors(1000, 2, device)
    with pytest.raises(RuntimeError, match="out of memory"):
        index(queries, 10**15)
    assert_searches_right(index, queries[:2])


@pytest.mark.parametrize("how", ["flat", "ivf", "ivf-rotate-refine", "op"])
def test_a_result_that_cannot_fit_is_refused_before_any_of_it_is_made(how, device):
    """Each of its tensors would fit by itself."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory += 1024 * int(re.search(r"SwapTotal:\s+(\d+)", Path("/proc/meminfo").read_text())[1])
    memory = torch.cuda.mem_get_info()[1] if device == "cuda" else memory
    query = vectors(1, 2, device)
    if how == "op" and device == "cuda":
        pytest.skip("the allocator refuses at once")
    search = filled(how, device) if how != "op" else lambda x, k: torchpq.knn(x, x, k)

    def refused():
        with pytest.raises(RuntimeError, match="out of memory"):
            search(query, memory // 11)

    assert with_peak(refused, device)[1] < 2**26


def test_small_uint8_values_stay_ids(device):
    index, queries = filled("flat", device), vectors(3, 2, device)
    for allow in (torch.tensor([0, 1] * 128), torch.tensor([0, 1, 3] * 100)):
        assert_same(index(queries, allow=allow.byte()), index(queries, allow=allow))


@pytest.mark.parametrize("kind", ["flat", "ivf"])
def test_a_cast_codebook_is_named(kind, device):
    index, x = filled(kind, device), vectors(3, 2, device)
    index.codebook.data = index.codebook.data.half()
    for call in (index, index.add, index.fit, lambda _: index.reconstruct([0])):
        with pytest.raises(RuntimeError, match="cast from float32"):
            call(x)


class ScaledEmbedding(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


WRONG_CALLS = {
    ValueError: [
        (lambda ix, x: ix(x[:, :5]), r"queries must have shape \[..., 12\], got \[4, 5\]"),
        (lambda ix, x: ix(x.T), r"transposed, so pass its \.T"),
        (lambda ix, x: ix.add(x.T), "transposed"),
        (lambda ix, x: ix(x.to("meta")), r"must be on cpu like the module, got meta; move"),
        (lambda ix, x: ix(x, 2**70), "k must be at most .* got 1180591620717411303424"),
        (lambda ix, x: ix(x[:0], 2**70), "k must be at most"),
        (lambda ix, x: setattr(ix, "k", 2**70), r"k must be below 2\*\*63"),
        (lambda ix, x: PQIndex(8, 2, k=2**70), r"k must be below 2\*\*63"),
        (lambda ix, x: ix(x, -1), "k must be at least 0, got -1"),
        (lambda ix, x: ix(x, allow=torch.zeros(3, 2).long()), r"allow must.*\[3, 2\]"),
        (lambda ix, x: ix(x, exclude=torch.zeros(3, 2).long()), r"exclude must.*\[3, 2\]"),
        (lambda ix, x: ix.add(x, [1, 2, 2, 4]), "distinct, but 2 repeats"),
        (lambda ix, x: ix.add(x, [1, 2, -1, 4]), "at least 0, got -1"),
        (lambda ix, x: ix.add(x, np.full(4, 2**63, np.uint64)), "at least 0"),
        (lambda ix, x: ix.add(x, [1, 2]), r"ids must have shape \[4\]"),
        (lambda ix, x: setattr(ix, "nprobe", 0), "nprobe must be at least 1"),
        (lambda ix, x: setattr(fitted("ivf-rotate-refine"), "refine", 0), "at least 1, got 0"),
        (lambda ix, x: setattr(ProductQuantizer(8, 2), "commitment", -1), "at least 0, got -1"),
        (lambda ix, x: ix.train(x), r"fit\(x\) learns"),
        (lambda ix, x: IVFPQIndex(DIM, 9, 4, 1).fit(x), "9 rows for nlist=9, but x has 4"),
        (lambda ix, x: PQIndex(8, 2, 0), "bits must be 1 to 16, got 0"),
        (lambda ix, x: PQIndex(8, 0), "m must be at least 1, got 0"),
        (lambda ix, x: IVFPQIndex(8, 0, 2), "nlist must be at least 1, got 0"),
        (lambda ix, x: PQIndex(100, 16), "nearest valid m is 20"),
        (lambda ix, x: ProductQuantizer(100, 16), "nearest valid m is 20"),
        (lambda ix, x: PQIndex(8, 2, metric="L2"), '"l2", "ip" or "cosine", got \'L2\''),
        (lambda ix, x: HammingIndex(8, hash_bits=0), "hash_bits must be at least 1"),
    ],
    TypeError: [
        (lambda ix, x: ix(x, allow=torch.ones(300).byte()), "allow looks like a mask.*bool"),
        (lambda ix, x: ix(x, exclude=np.zeros((4, 300), np.uint8)), "exclude looks like a mask"),
        (lambda ix, x: ix.remove(torch.arange(300).byte() % 2), "ids looks like a mask"),
        (lambda ix, x: ix(x, 2.5), "k must be an integer, got 2.5"),
        (lambda ix, x: ix(["text"]), "queries must be a tensor or a NumPy array"),
        (lambda ix, x: ix(x.cfloat()), "must be real"),
        (lambda ix, x: ix(x, exclude=torch.ones(300).bool()), "not a bool mask"),
        (lambda ix, x: ix.add(x, torch.rand(4)), "floating-point"),
        (lambda ix, x: PQIndex(8, 2, refine=True), "refine must be an integer, got True"),
        (lambda ix, x: ix(x, exclude=[[1], [2, 3], [], []]), "exclude must.*pad rows of ids"),
        (lambda ix, x: ix.add([x[:1], x[1:]]), "x must.*join batches with torch.cat"),
        (lambda ix, x: ix.remove({3, 6}), r"got set; gather.*list\(\)"),
        (lambda ix, x: from_state_dict("index.pt"), "got str.*torch.load"),
        (lambda ix, x: module_and_input("shortlist")[0](x.numpy()), "must be a tensor"),
        (lambda ix, x: module_and_input("shortlist")[0](x.tolist()), "must be a tensor"),
        (lambda ix, x: ProductQuantizer(DIM, 4).decode(x[:, :4].long().numpy()), "pack_codes"),
        (lambda ix, x: ProductQuantizer(DIM, 4).decode(x[:, :4].long()), "pack_codes"),
        (lambda ix, x: PQEmbedding.from_embedding(ScaledEmbedding(9, 4), 2), "own forward"),
        (lambda ix, x: ShortlistLinear.from_linear(weight_norm(nn.Linear(4, 9))), "is computed"),
    ],
    RuntimeError: [
        (lambda ix, x: ix.fit(x), r"300 vectors.*reset\(\)"),
        (lambda ix, x: from_state_dict({0: 1, "best": ix.state_dict()}), r"pass state\['best'\]"),
        (lambda ix, x: MAKERS["ivf"]().add(x), "not fitted; call fit"),
    ],
    AttributeError: [
        (lambda ix, x: setattr(ix, "metric", "ip"), "metric is fixed"),
        (lambda ix, x: setattr(ix, "refine", 2), "refine is fixed"),
        (lambda ix, x: setattr(ix, "ntotal", 0), "ntotal counts the vectors"),
    ],
}


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(error, *case) for error, cases in WRONG_CALLS.items() for case in cases],
)
def test_wrong_calls_say_what_is_wrong_and_change_nothing(error, call, message):
    index = filled("ivf")
    before = index.state_dict()
    with pytest.raises(error, match=message):
        call(index, vectors(4, 2))
    assert_same(index.state_dict(), before)


def test_repr_shows_settings_and_size():
    text = repr(filled("ivf"))
    assert text.startswith("IVFPQIndex(dim=12, nlist=8, m=4, bits=4, metric='l2', nprobe=3, k=10")
    assert "ntotal=300" in text
    assert "KiB" in text


def test_searches_leak_nothing(device):
    index, query = filled("ivf", device), vectors(1, 2, device)
    assert_no_leak(lambda: index(query), 10_000, device)


def test_replaced_storage_is_freed_at_once():
    index = filled("ivf")
    old = weakref.ref(index._storage.codes.rows)
    index.add(vectors(1000, 5))
    assert old() is None
