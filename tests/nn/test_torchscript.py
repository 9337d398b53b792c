import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from nn.helpers import (
    DIM,
    LAYERS,
    MAKERS,
    Calls,
    assert_same,
    every_kind,
    every_module,
    filled,
    main_kinds,
    module_and_input,
    vectors,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RELOAD = """
import sys, torch, torchpq
cases = torch.load(sys.argv[1])
for path, x, expected in cases:
    torch.testing.assert_close(torch.jit.load(path)(x), expected)
print(len(cases))
"""


@pytest.mark.slow
def test_every_module_scripts_traces_and_loads_in_a_new_process(device, tmp_path):
    cases = []
    for kind in [*MAKERS, *LAYERS]:
        module, x = module_and_input(kind, device)
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            graphs = {"script": torch.jit.script(module), "trace": torch.jit.trace(module, x[:2])}
        for name, graph in graphs.items():
            cases.append((str(tmp_path / f"{kind}.{name}"), x, module(x)))
            graph.save(cases[-1][0])
    torch.save(cases, tmp_path / "cases.pt")
    output = subprocess.check_output([sys.executable, "-c", RELOAD, tmp_path / "cases.pt"])
    assert int(output) == len(cases)


@every_kind
def test_a_saved_script_keeps_the_whole_interface(kind, device, tmp_path):
    index, queries = filled(kind, device), vectors(5, 2, device)
    torch.jit.script(index).save(tmp_path / "index.pt")
    script = torch.jit.load(str(tmp_path / "index.pt"))

    def life(module):
        module.k, module.nprobe = 4, 5
        with torch.inference_mode():
            seen = [module.add(vectors(200, 3))]
        seen += [
            module.remove(torch.arange(50)),
            module.add(vectors(3, 4), torch.arange(59, 62), True),
        ]
        seen += [module.ntotal, module(queries), module(queries, 6, torch.arange(500), seen[2])]
        seen.append(module.reconstruct(torch.tensor([60, -1])))
        seen.append(module.reconstruct(torch.tensor([60, -1]), module.refine > 0))
        module.reset()
        return [*seen, module.ntotal, module.add(queries), module(queries)]

    torch.testing.assert_close(life(script), life(index))


def test_a_script_names_what_is_wrong():
    script, x = torch.jit.script(filled("ivf")), vectors(3, 2)
    with pytest.raises(torch.jit.Error, match=r"must have shape \[..., 12\], got \[12, 3\]"):
        script(x.T)
    with pytest.raises(torch.jit.Error, match="id 3 is already in the index"):
        script.add(x, torch.tensor([1, 2, 3]))
    x[2, 0] = float("nan")
    with pytest.raises(torch.jit.Error, match="row 2 of x is not finite"):
        script.add(x, torch.tensor([1, 2, 3]), True)
    assert script.ntotal == 300


@main_kinds
def test_a_script_and_its_source_do_not_disturb_each_other(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    script, one, other = torch.jit.script(index), filled(kind, device), filled(kind, device)
    for module in (script, one):
        module.add(queries[:2])
    for module in (index, other):
        module.add(queries[2:])
        module.remove(torch.arange(400))
    torch.testing.assert_close((script(queries), index(queries)), (one(queries), other(queries)))


@main_kinds
def test_a_trace_is_a_snapshot(kind, device):
    index, queries = filled(kind, device), vectors(5, 2, device)
    trace, expected = torch.jit.trace(index, queries), index(queries)
    index.remove(expected[1])
    index.add(queries)
    torch.testing.assert_close(trace(queries), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # about the checks of widths
@pytest.mark.parametrize(
    ("kind", "method", "source"),
    [
        ("quantizer", "encode", None),
        ("quantizer", "decode", "encode"),
        ("stages", "encode", None),
        ("stages", "decode", "encode"),
        ("embedding", "logits", None),
        ("shortlist", "shortlist", None),
    ],
)
def test_the_other_methods_of_a_layer_trace(kind, method, source, device):
    layer, x = module_and_input(kind, device)[0], vectors(9, 3, device)
    x = getattr(layer, source)(x) if source else x
    trace = torch.jit.trace(Calls(layer, method), x[:2])
    torch.testing.assert_close(trace(x), getattr(layer, method)(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_takes_an_absent_id_for_padding(device):
    index, ids = filled("ivf", device), torch.tensor([3, 4, 10**6], device=device)
    trace = torch.jit.trace(Calls(index, "reconstruct"), ids[:1])
    torch.testing.assert_close(trace(ids), index.reconstruct([3, -1, -1]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_decoder_still_checks_its_indices():
    layer, x = module_and_input("stages")
    trace = torch.jit.trace(Calls(layer, "decode"), layer.encode(x))
    with pytest.raises(torch.jit.Error, match="indices must be -1 to 6, got 7"):
        trace(torch.full_like(layer.encode(x), 7))


class Retriever(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.encoder, self.index = torch.nn.Linear(DIM, DIM), index

    def forward(self, x, allow, exclude):
        return self.index(self.encoder(x), 4, allow, exclude)


@pytest.mark.parametrize("kind", ["flat", "ivf-cosine-rotate", "flat-cosine-refine"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_filters_and_gradients_inside_a_model(kind, how, device):
    model = Retriever(filled(kind)).to(device)

    def arguments(batch, allowed, barred):
        exclude = torch.randint(300, (batch, barred), device=device) * 3
        return vectors(batch, 2, device), torch.arange(allowed, device=device), exclude

    graph = (
        torch.jit.script(model) if how == "script" else torch.jit.trace(model, arguments(2, 9, 120))
    )
    inputs = arguments(7, 700, 100)
    expected = model(*inputs)
    (gradient,) = torch.autograd.grad(expected[0].sum(), model.encoder.weight)
    for _ in range(3):  # the executor specialises after profiling runs
        scores, ids = graph(*inputs)
        torch.testing.assert_close((scores, ids), expected)
        torch.testing.assert_close(
            torch.autograd.grad(scores.sum(), model.encoder.weight)[0], gradient
        )


def test_a_trace_honours_more_exclusions_than_it_was_made_with():
    model, allow = Retriever(filled("flat")), torch.arange(900)
    trace = torch.jit.trace(model, (vectors(2, 2), allow, allow[:3]))
    arguments = vectors(2, 2), allow, allow[:800]
    torch.testing.assert_close(trace(*arguments), model(*arguments))


@every_module
def test_a_script_moves_between_devices(kind, device):
    module, x = module_and_input(kind)
    expected = module(x)
    moved = torch.jit.script(module).to(device)
    torch.testing.assert_close(moved(x.to(device)), expected, check_device=False)


def test_scripted_layers_keep_their_methods():
    quantizer, x = module_and_input("quantizer")
    script = torch.jit.script(quantizer)
    assert_same(script.decode(script.encode(x)), quantizer(x)[0])
    layer, x = module_and_input("shortlist")
    assert_same(torch.jit.script(layer).shortlist(x), layer.shortlist(x))


def test_settings_given_as_numpy_numbers_still_script():
    index, queries = filled("ivf-rotate-refine"), vectors(3, 2)
    index.k, index.nprobe, index.refine, index.dim = np.array([4, 5, 6, index.dim])
    assert_same(torch.jit.script(index)(queries), index(queries))


@main_kinds
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_a_cast_script_says_so_at_the_next_call(kind, dtype, device):
    script, x = torch.jit.script(filled(kind, device)).to(dtype), vectors(3, 2, device)
    for call in (script, script.add):
        with pytest.raises(torch.jit.Error, match="cast from float32"):
            call(x)


def test_a_script_cast_to_float32_is_as_it_was(device):
    index, x = filled("ivf-rotate-refine", device), vectors(3, 2, device)
    script = torch.jit.script(filled("ivf-rotate-refine", device)).float()
    assert_same((script.add(x), script(x)), (index.add(x), index(x)))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_scripted_layer_may_be_cast(kind, device):
    (layer, x), (other, _) = module_and_input(kind, device), module_and_input(kind, device)
    other.load_state_dict(layer.state_dict())
    x = x.double() if x.is_floating_point() else x
    torch.testing.assert_close(torch.jit.script(other).double()(x), layer.double()(x))


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("ivf", "nprobe", 0, "nprobe must be at least 1, got 0"),
        ("ivf", "k", -1, "k must be at least 0, got -1"),
        ("ivf-rotate-refine", "k", 2**62, "k must be at most"),
        ("ivf", "refine", 2, "refine may change only between positive values, got 2"),
        ("ivf-rotate-refine", "refine", 0, "refine may change only"),
        ("flat", "refine", -1, "refine may change only"),
    ],
)
def test_a_bad_setting_of_a_script_is_named_at_the_next_call(kind, name, value, message, device):
    script = torch.jit.script(filled(kind, device))
    setattr(script, name, value)
    with pytest.raises(torch.jit.Error, match=message):
        script(vectors(3, 2, device))


def test_a_saved_script_shows_its_fixed_settings_and_refuses_others(tmp_path):
    torch.jit.script(filled("ivf")).save(tmp_path / "index.pt")
    script = torch.jit.load(str(tmp_path / "index.pt"))
    assert (script.dim, script.nlist, script.metric, script.rotate) == (DIM, 8, "l2", False)
    with pytest.raises(RuntimeError, match="Can't set constant 'metric'"):
        script.metric = "ip"
