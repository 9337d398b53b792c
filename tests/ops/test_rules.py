"""What holds for every op, on every device."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch

import torchpq
from leaks import assert_no_leak
from ops.checks import FLOATS, assert_within
from ops.inputs import shifted, strided
from ops.samples import (
    ALL_OPS,
    ATTENTION_OPS,
    OPS,
    PUBLIC_OPS,
    TRAINING_OPS,
    call,
    call_reference,
    changed,
    every_op,
    every_size,
    sample,
    tensors_in,
)
from ops.test_attention import assert_attention
from ops.test_cache_attention import assert_cache_attention

DIVIDING = "_centroid_means", "_normalize", "_summarize_stages", "_follow_rows", "_move_codewords"
SLACK = dict.fromkeys(DIVIDING, 1e-6)
OWN_LEADING = "adc_scan", "_centroid_means", *ATTENTION_OPS, *TRAINING_OPS[5:]


def assert_as_reference(op, arguments):
    __tracebackhide__ = True
    if op == "pq_attention":
        return assert_attention(call(op, arguments), list(arguments.values()))
    if op == "_attend_to_cache":
        return assert_cache_attention(*call(op, arguments), list(arguments.values()))
    assert_within(call(op, arguments), call_reference(op, arguments), SLACK.get(op, 0))


def test_every_op_has_a_sample():
    registered = torch._C._dispatch_get_all_op_names()
    assert {name for name in registered if name.startswith("torchpq::")} == {
        f"torchpq::{op}" for op in ALL_OPS
    }


def test_ops_keep_the_schemas_that_saved_models_name():
    """Private ops too. Never change a line of the file: add one."""
    lines = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    kept = [torch._C.parse_schema(line) for line in lines]
    assert {schema.name for schema in kept} == {f"torchpq::{op}" for op in ALL_OPS}
    for schema in kept:
        op = getattr(torch.ops.torchpq, schema.name.removeprefix("torchpq::"))
        assert op.default._schema.is_backward_compatible_with(schema), schema


@pytest.mark.parametrize("layout", [shifted, strided])
@every_size
@every_op
def test_any_strides_and_offset(op, size, layout, backend):
    assert_as_reference(op, changed(sample(op, backend, size), layout))


@every_op
def test_expanded_input(op, device):
    arguments = sample(op, device)
    name, first = next(iter(arguments.items()))
    assert_as_reference(op, arguments | {name: first[:1].expand_as(first)})


@pytest.mark.parametrize("first", range(3))
@every_op
def test_dtypes_mix_freely(op, first, backend):
    dtypes = cycle(FLOATS[first:] + FLOATS[:first])
    arguments = changed(sample(op, backend), lambda x: x.to(next(dtypes)), only_floats=True)
    assert_as_reference(op, arguments)


@pytest.mark.parametrize("leading", [(), (2, 2), (1, 4, 1), (0,), (3, 0)], ids=str)
@pytest.mark.parametrize("op", [op for op in OPS if op not in OWN_LEADING])
def test_leading_dimensions(op, leading, device):
    def reshaped(x):
        return x[: torch.Size(leading).numel()].reshape((*leading, *x.shape[1:]))

    arguments = sample(op, device)
    batched = {
        next(iter(arguments)),
        "scales" if op == "sq_decode" else "probes",
        "rows",
        "hashed",
        "thresholds",
        "upstream",
        "lists",
    } & set(arguments)
    outputs = call(op, arguments | {name: reshaped(arguments[name]) for name in batched})
    assert_within(outputs, [reshaped(x) for x in call_reference(op, arguments)], SLACK.get(op, 0))


@every_size
@every_op
def test_same_bits_twice_and_inputs_untouched(op, size, backend):
    arguments = sample(op, backend, size, torch.randn)
    before = changed(arguments, torch.clone)
    assert_within(call(op, arguments), call(op, arguments))
    assert_within(tuple(tensors_in(arguments).values()), tensors_in(before).values())


@every_size
@every_op
def test_thread_count_changes_nothing(op, size, set_threads):
    arguments = sample(op, "cpu", size, torch.randn)
    set_threads(1)
    alone = call(op, arguments)
    for threads in (2, 7):
        set_threads(threads)
        assert_within(call(op, arguments), alone, what=f"{threads=}")


@every_op
def test_tf32_and_autocast_change_nothing(op, device):
    arguments = sample(op, device, "many", torch.randn)
    plain = call(op, arguments)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_within(call(op, arguments), plain)
    finally:
        torch.set_float32_matmul_precision("highest")


@every_op
def test_four_threads_at_once(op, device):
    calls = [sample(op, device, size, torch.randn) for size in ("few", "many")]
    alone = [call(op, arguments) for arguments in calls]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda arguments: call(op, arguments), calls * 4)
    for got, wanted in zip(together, alone * 4, strict=True):
        assert_within(got, wanted)


@every_op
def test_autograd_free(op, device):
    arguments = changed(sample(op, device), lambda x: strided(x).requires_grad_(), only_floats=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outputs = call(op, arguments)
    assert not any(x.requires_grad or x.grad_fn for x in outputs)


def test_calls_leak_nothing(device):
    calls = {op: sample(op, device) for op in OPS}
    assert_no_leak(lambda: [call(op, arguments) for op, arguments in calls.items()], 2000, device)


@every_op
def test_opcheck(op, device):
    overload = getattr(torch.ops.torchpq, op).default
    torch.library.opcheck(overload, tuple(sample(op, device).values()))


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_python_twin(op):
    arguments = sample(op, "cpu")
    assert getattr(torchpq, op).__doc__
    assert_within(call(op, arguments, torchpq), call(op, arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_a_twin_scripts_and_compiles(op):
    twin, arguments = getattr(torchpq, op), sample(op, "cpu")
    for graph in (torch.jit.script(twin), torch.compile(twin, backend="eager", fullgraph=True)):
        torch.testing.assert_close(graph(**arguments), twin(**arguments))
    torch.compiler.reset()


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_a_twin_takes_numpy_arrays(op, device):
    def backwards(x):
        return np.flip(x.cpu().flip(0).numpy(), 0)

    arguments = sample(op, device)
    wanted, twin = call(op, changed(arguments, torch.Tensor.cpu)), getattr(torchpq, op)
    assert_within(call(op, changed(arguments, backwards), torchpq), wanted)
    for name, tensor in tensors_in(arguments).items():
        found = twin(*(arguments | {name: backwards(tensor)}).values())
        torch.testing.assert_close(
            found, twin(**arguments), check_device=len(tensors_in(arguments)) > 1
        )


def test_arrays_with_strides_that_numpy_overlooks():
    x = np.array([[3.0, 4.0]], np.float32)
    record = np.array([((3, 4), 0)], [("x", np.float32, 2), ("tag", np.uint8)])
    for odd in (x[::-1], record["x"], x.astype(np.longdouble)):
        assert torchpq.l2norm(odd).tolist() == [5]
