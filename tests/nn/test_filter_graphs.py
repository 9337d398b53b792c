"""Filters in scripts, compiled and exported programs and CUDA graphs, with new values."""

import warnings

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from nn.helpers import assert_same, labelled, main_kinds, vectors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Shop(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x, shops, limit, allow, seen):
        where = {"shop not in": shops, "price <=": limit}
        return self.index(x, 4, allow, seen, where, 2)


def shop_arguments(batch, seed, allow, device):
    generator = torch.Generator().manual_seed(seed)
    shops, seen = (torch.randint(n, (batch, 2 + seed), generator=generator) for n in (7, 900))
    shape = {"ids": (500 + seed,), "mask": (700 + seed,), "each": (batch, 400 + seed)}[allow]
    ids = torch.randint(900, shape, generator=generator)
    arguments = (
        vectors(batch, seed),
        shops,
        torch.tensor(9.0 + seed),
        ids > 400 if allow == "mask" else ids,
        seen,
    )
    return tuple(x.to(device) for x in arguments)


every_allow = pytest.mark.parametrize("allow", ["ids", "mask", "each"])


@every_allow
@pytest.mark.parametrize("kind", ["ivf-rotate-refine", "hamming"])
@pytest.mark.parametrize("how", ["script", "trace", "compile", "export", "strict export"])
def test_a_graph_takes_new_filter_values(how, kind, allow, device, tmp_path):
    model, example = Shop(labelled(kind, device)), shop_arguments(6, 1, allow, device)
    counter = CompileCounterWithBackend("aot_eager")
    if how == "compile":
        torch.compiler.reset()
        graph = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    elif how.endswith("export"):
        sizes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in example]
        program = torch.export.export(model, example, dynamic_shapes=sizes, strict=how != "export")
        torch.export.save(program, tmp_path / "graph.pt2")
        graph = torch.export.load(tmp_path / "graph.pt2").module()
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            made = torch.jit.script(model) if how == "script" else torch.jit.trace(model, example)
        made.save(tmp_path / "graph.pt")
        graph = torch.jit.load(str(tmp_path / "graph.pt"))
    for batch, seed in ((7, 2), (9, 3), (20, 0)):
        arguments = shop_arguments(batch, seed, allow, device)
        torch.testing.assert_close(graph(*arguments), model(*arguments))
    assert counter.frame_count == (how == "compile")


class HoldsSeen(Shop):
    def forward(self, *arguments):
        return super().forward(*arguments), self.index.contains(arguments[-1])


@every_allow
def test_a_trace_clamps_to_no_size_as_that_stays_on_the_cpu(allow):
    model = HoldsSeen(labelled("scalar-ivf-ip", "cpu"))
    graph = torch.jit.trace(model, shop_arguments(6, 1, allow, "cpu")).inlined_graph
    clamps = [node for node in graph.nodes() if node.kind().startswith("aten::clamp")]
    bounds = [bound for node in clamps for bound in list(node.inputs())[1:]]
    assert graph.findNode("aten::searchsorted")
    assert not any(isinstance(bound.type(), torch.TensorType) for bound in bounds)


def test_no_slice_is_searched_as_inductor_cannot_do_that_on_a_gpu():
    model = HoldsSeen(labelled("scalar-ivf-ip", "cpu"))
    graph = (
        torch.export.export(model, shop_arguments(6, 1, "ids", "cpu")).run_decompositions().graph
    )
    searched = [node.args[0] for node in graph.nodes if "aten.searchsorted" in str(node.target)]
    assert len(searched) >= 2
    while searched:
        node = searched.pop()
        assert node.target != torch.ops.aten.slice.Tensor
        searched += node.args[:1] if node.target == torch.ops.aten.clone.default else ()


@pytest.mark.slow
def test_inductor_finds_ids_in_an_exported_program(device):
    model = HoldsSeen(labelled("scalar-ivf-ip", device))
    arguments = shop_arguments(6, 1, "each", device)
    compiled = torch.compile(torch.export.export(model, arguments).module())
    torch.testing.assert_close(compiled(*arguments), model(*arguments))


@pytest.mark.slow
def test_inductor_takes_new_filter_values(device, tmp_path):
    model, example = Shop(labelled("scalar-ivf-ip", device)), shop_arguments(6, 1, "ids", device)
    sizes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in example]
    program = torch.export.export(model, example, dynamic_shapes=sizes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for graph in (torch._inductor.aoti_load_package(path), compiled):
        for batch, seed in ((7, 2), (9, 3)):
            arguments = shop_arguments(batch, seed, "ids", device)
            torch.testing.assert_close(tuple(graph(*arguments)), model(*arguments))


@pytest.mark.parametrize("how", ["function", "frozen trace", "frozen script"])
def test_a_graph_that_holds_the_fields_as_constants_runs_again(how, device):
    index, arguments = labelled("ivf", device), shop_arguments(6, 1, "each", device)
    model, x = Shop(index).eval(), arguments[0]
    if how == "function":
        model, arguments = lambda x: index(x, where={"shop <": 3, "price >": 1.5}), (x,)
    graph = torch.jit.script(model) if "script" in how else torch.jit.trace(model, arguments)
    graph = torch.jit.freeze(graph) if "frozen" in how else graph
    for _ in range(4):
        torch.testing.assert_close(graph(*arguments), model(*arguments))


def test_numbers_and_lists_compile(device):
    index, queries = labelled("ivf", device), vectors(3, 2, device)

    def search(limit, shop):
        where = {"price <=": limit, "shop !=": shop, "tags not in": [2, 4], "price >": [0, 1, 2]}
        return index(queries, where=where, exclude=[3, 6], nprobe=shop + 1)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(search, backend=counter, fullgraph=True)
    for step in range(2, 14):
        assert_same(compiled(step + 0.5, step), search(step + 0.5, step))
    assert counter.frame_count <= 3


def test_vmap_over_queries_and_their_values(device):
    index, queries = labelled("ivf", device), vectors(6, 2, device)
    shops = torch.arange(6, device=device)
    search = lambda queries, shops: index(queries, where={"shop ==": shops})  # noqa: E731
    torch.testing.assert_close(torch.vmap(search)(queries, shops), search(queries, shops))


@pytest.mark.cuda
@every_allow
@main_kinds
def test_a_cuda_graph_replays_with_new_filter_values(kind, allow):
    index, arguments = labelled(kind, "cuda"), shop_arguments(6, 1, allow, "cuda")
    x, shops, limit, allowed, seen = arguments

    def search():
        where = {"shop not in": shops, "price <=": limit, "price >": 1.5, "tags not in": [2, 4]}
        return index(x, 4, allowed, seen, where)

    search()  # loads the kernels, which a capture may not
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = search()
    for shift in (1, 2):
        limit += 5
        for tensor in (shops, allowed, seen):
            tensor.copy_(tensor.roll(shift, 0))
        graph.replay()
        assert_same(found, search())


@pytest.mark.cuda
@main_kinds
def test_no_filter_waits_for_the_gpu(kind):
    index, queries = labelled(kind, "cuda"), vectors(3, 2, "cuda")
    limits = torch.tensor([9, 15, 20], dtype=torch.float64, device="cuda")
    where = {"shop !=": 1, "price <=": limits, "price >": [0.5, 1, 2], "id not in": np.arange(9)}
    allows = list(range(600)), torch.ones(700).bool(), torch.arange(900).view(3, 300).pin_memory()
    expected = [index(queries, 5, allow, [[30], [33], [-1]], where) for allow in allows]
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(200_000_000)
        found = [index(queries, 5, allow, [[30], [33], [-1]], where) for allow in allows]
        allows[2].fill_(-1)  # before the GPU has come to the copy
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(found, expected)
