"""torch.compile, torch.export, AOTInductor, CUDA graphs and inference mode."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

from nn.helpers import (
    LAYERS,
    assert_same,
    every_module,
    filled,
    main_kinds,
    module_and_input,
    vectors,
)

SAMPLE = ["flat", "ivf-cosine-rotate", "hamming-rotate-refine", *LAYERS]
BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def outputs_and_gradients(call, module, x):
    x = x.clone().requires_grad_(x.is_floating_point())
    outputs = call(x)
    loss = sum(t.clamp_min(-9).square().sum() for t in tree_leaves(outputs) if t.requires_grad)
    leaves = [t for t in (x, *module.parameters()) if t.requires_grad]
    return outputs, torch.autograd.grad(loss, leaves)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLE)
def test_compiled_forward_and_backward_at_any_batch_size(kind, device):
    module, x = module_and_input(kind, device, batch=30)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module.requires_grad_(), backend=counter, fullgraph=True, dynamic=True)
    compilations = set()  # the first call starts over if it must specialise on a float
    for batch in (x[:7], x[:19], x):
        torch.testing.assert_close(
            outputs_and_gradients(compiled, module, batch),
            outputs_and_gradients(module, module, batch),
            rtol=1e-4,
            atol=1e-4,
        )
        compilations.add(counter.frame_count)
    assert compilations in ({1}, {2})


@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine"])
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_compiled_search_follows_a_changing_index_without_recompiling(kind, reads_first, device):
    index, counter = filled(kind, device), CompileCounterWithBackend("eager")

    def search(*arguments):
        assert index.centroids is None or len(index.centroids) == 8
        return index(*arguments)

    compiled = torch.compile(search if reads_first else index, backend=counter, fullgraph=True)
    for step in range(10):
        queries, allow = vectors(3 + step, 2, device), torch.arange(1000 + 50 * step, device=device)
        exclude = index(queries)[1][:, :2].contiguous()
        expected = index(queries, 5 + step, allow, exclude)
        assert_same(compiled(queries, 5 + step, allow, exclude), expected)
        index.add(vectors(100, step))
        index.remove(expected[1][0])
    assert counter.frame_count <= 3


@pytest.mark.parametrize("is_export", [False, True])
def test_a_change_copies_the_rows_after_an_export_but_not_after_compiling(is_export, device):
    index, queries = filled("flat", device), vectors(5, 2, device)
    if is_export:
        torch.export.export(index, (queries,), strict=True)
    else:
        torch.compile(index, backend="eager", fullgraph=True)(queries)
    before = index._storage.ids.rows
    index.remove([0])
    assert (index._storage.ids.rows.data_ptr() != before.data_ptr()) == is_export


@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine"])
def test_a_compiled_step_may_change_the_index_before_backward(kind, device):
    def step(index, queries):
        scores, ids = index(queries)
        index.add(queries[:5], ids[0, :5], replace=True)
        index.remove(ids[1])
        return scores

    def run(call):
        index, queries = filled(kind, device), vectors(200, 2, device).requires_grad_()
        return torch.autograd.grad(call(index, queries).sum(), queries), index.state_dict()

    compiled = torch.compile(step, backend="aot_eager_decomp_partition")
    torch.testing.assert_close(run(compiled), run(step))


@every_module
def test_export_with_a_dynamic_batch(kind, device, tmp_path):
    module, x = module_and_input(kind, device, batch=9)
    with torch.no_grad():
        torch.export.save(
            torch.export.export(module, (x[:3],), dynamic_shapes=BATCH), tmp_path / "m.pt2"
        )
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    for batch in (x, x[:1]):
        torch.testing.assert_close(loaded(batch), module(batch))


@pytest.mark.parametrize("kind", ["flat", "ivf-ip"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_with_filters_is_a_snapshot(kind, strict, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    arguments = queries, 4, torch.arange(600, device=device), index(queries)[1][:, :2].contiguous()
    exported, expected = torch.export.export(index, arguments, strict=strict), index(*arguments)
    index.remove(expected[1])
    index.add(queries)
    assert_same(exported.module()(*arguments), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLE)
def test_an_aot_inductor_package(kind, device, tmp_path):
    module, x = module_and_input(kind, device, batch=9)
    with torch.no_grad():
        program = torch.export.export(module, (x[:3],), dynamic_shapes=BATCH)
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "m.pt2")
        )
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), module(x))


@every_module
def test_inference_mode(kind, device):
    module, x = module_and_input(kind, device)
    with torch.inference_mode():
        outputs = module(x.clone())
        made_inside = module_and_input(kind, device)[0]
        made_inside.load_state_dict(module.state_dict())
        assert_same(made_inside(x), outputs)
    assert_same(outputs, module(x))


def captured(call):
    call()  # loads the kernels, which a capture may not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    return graph, outputs


@pytest.mark.cuda
@every_module
@torch.no_grad()
def test_a_cuda_graph_of_the_whole_call(kind):
    module, x = module_and_input(kind, "cuda")
    graph, outputs = captured(lambda: module(x))
    x.copy_(x.flip(0))
    graph.replay()
    torch.testing.assert_close(outputs, module(x))


@pytest.mark.cuda
@main_kinds
def test_a_cuda_graph_with_filters_is_a_snapshot(kind):
    index, queries = filled(kind, "cuda"), vectors(5, 2, "cuda")
    arguments = queries, 4, torch.arange(600, device="cuda"), index(queries)[1][:, :2]
    graph, outputs = captured(lambda: index(*arguments))
    expected = index(*arguments)
    index.remove(expected[1])
    index.add(vectors(500, 3))
    graph.replay()
    assert_same(outputs, expected)
