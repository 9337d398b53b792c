"""The rules of all ops, for the arguments that carry a filter."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only

from leaks import assert_no_leak
from ops.checks import assert_within
from ops.filters import Filter, Index

both_verbs = pytest.mark.parametrize("verb", ["search", "count"])


def sample(verb, device, kind="pq", lists=24, **rest):
    index = Index(kind, lists, 6, rows=300).add_vectors(8)
    where = Filter([index.share(0.8, shared=True), index.tenants(2)], exclude=index.best_ids(20))
    wanted = {"k": 5} if verb == "search" else {"thresholds": torch.rand(6) * 30_000}
    return index.op(verb).default, index.arguments(where, device, **wanted, **rest)


def second(change):
    return lambda items: [items[0], change(items[1])]


# The argument, how to spoil it, and the message of the real kernel and of the fake one.
FAULTS = [
    ("columns", lambda x: x[:1], "columns must be as many as values and tests, got 1, 2 and 2"),
    ("columns", lambda x: None, "columns must be as many as values and tests, got 0, 2 and 2"),
    ("columns", second(lambda x: x[1:]), r"columns\[1\] must be .* got .*int64 \[299\]"),
    ("columns", second(torch.Tensor.int), r"columns\[1\] must be .* got .*int32"),
    ("values", second(torch.Tensor.float), r"values\[1\] must be of the dtype of columns\[1\]"),
    ("values", second(lambda x: x[1:]), r"values\[1\] must .* leading dimensions .* \[5, 1\]"),
    ("values", second(lambda x: x[0, 0]), r"values\[1\] must .* got .*int64 \[\]"),
    ("values", second(lambda x: x[:, 0]), r"values\[1\] must .* unless it is a set, got .*\[6\]"),
    ("tests", second(lambda _: 11), r"tests\[1\] must be 0 to 10 .* got 11"),
    ("tests", second(lambda _: -1), r"tests\[1\] must be 0 to 10 .* got -1"),
    ("tests", lambda x: [8, x[1]], r"tests\[0\] must be 0 to 7 for .*float32.* got 8"),
    ("exclude", torch.Tensor.float, "exclude must .*integer.* got .*float32"),
    ("exclude", lambda x: x[1:], r"exclude must .* leading dimensions .* \[5, 20\]"),
]


def assert_refused(op, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        op(**arguments)
    with FakeTensorMode() as mode, pytest.raises(RuntimeError, match=message):
        op(**tree_map_only(torch.Tensor, mode.from_tensor, arguments))


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS)
@both_verbs
def test_a_bad_argument_is_named(verb, name, spoil, message, device):
    op, arguments = sample(verb, device)
    assert_refused(op, arguments | {name: spoil(arguments[name])}, message)


def test_too_many_conditions(device):
    op, arguments = sample("search", device)
    many = {name: arguments[name][:1] * 65 for name in ("columns", "values", "tests")}
    assert_refused(op, arguments | many, "columns must be at most 64, got 65")


def test_bad_arguments_of_a_count(device):
    op, arguments = sample("count", device)
    short = {"thresholds": arguments["thresholds"][1:]}
    assert_refused(op, arguments | short, r"thresholds must .* leading dimensions .* \[5\]")
    with pytest.raises(RuntimeError, match="refine must be 0 in a count without refines_all"):
        op(**arguments, refine=2)
    with pytest.raises(RuntimeError, match="refine needs vectors"):
        op(**arguments | {"vectors": None}, refines_all=True)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["columns", "values"])
def test_a_condition_on_another_device_is_named(name):
    op, arguments = sample("search", "cuda")
    with pytest.raises(RuntimeError, match=rf"{name}\[1\] must be on cuda:0 like queries"):
        op(**arguments | {name: second(torch.Tensor.cpu)(arguments[name])})


@pytest.mark.parametrize(
    ("kind", "lists", "refines_all"),
    [
        ("pq", 24, False),
        ("points", 0, False),
        ("scalar4", 24, True),
        ("bits", 0, False),
        ("bits", 0, True),
    ],
)
@both_verbs
def test_opcheck(verb, kind, lists, refines_all, device):
    op, arguments = sample(verb, device, kind, lists, refines_all=refines_all)
    torch.library.opcheck(op, (), arguments)


def test_calls_leak_nothing(device):
    calls = [sample(verb, device) for verb in ("search", "count")]
    assert_no_leak(lambda: [op(**arguments) for op, arguments in calls], 2000, device)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    ["queries", "queries values", "exclude values", "queries values exclude", "queries columns"],
)
@both_verbs
def test_vmap_is_a_loop(verb, names, device):
    """torch does not look into an optional list, so some other argument must be mapped too."""
    op, arguments = sample(verb, device)

    def varied(x):
        return [x, x.flip(0) * (0.5 if x.is_floating_point() else 1), x.roll(1, 0)]

    def run(mapped):
        return op(**arguments | mapped)

    given = {name: arguments[name] for name in names.split()}
    loop = [run(tree_map(lambda x, at=at: varied(x)[at], given)) for at in range(3)]
    mapped = torch.vmap(run, -1)(tree_map(lambda x: torch.stack(varied(x), -1), given))
    assert_within(mapped, tree_map(lambda *items: torch.stack(items), *loop))
