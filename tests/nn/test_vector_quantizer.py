"""What a VectorQuantizer computes and learns. test_training_loops.py has what it must survive."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss, normalize

from nn.helpers import DIM, assert_same, vectors
from torchpq.nn import VectorQuantizer, from_state_dict
from watch import Watch

every_decay = pytest.mark.parametrize("decay", [0.9, None])
every_metric = pytest.mark.parametrize("metric", ["l2", "cosine"])


def started(device, size=10, **settings):
    layer = VectorQuantizer(DIM, size, **{"stages": 3, "groups": 2} | settings).to(device)
    layer(vectors(200, 0, device))
    return layer


def by_definition(layer, x, stages):
    """The sum of the codewords, the indices, the loss and each stage's input, for `x [N, dim]`."""
    left, total, indices, loss, inputs = x.view(len(x), layer.groups, -1), 0, [], 0, []
    for codebook in layer.codebook[:stages]:
        seen = left
        if layer.metric == "cosine":
            seen, codebook = normalize(left, dim=-1), normalize(codebook, dim=-1)
        indices.append((seen[:, :, None] - codebook).square().sum(-1).argmin(-1))
        codewords = codebook[torch.arange(layer.groups), indices[-1]]
        loss = loss + layer.commitment * mse_loss(seen, codewords.detach())
        if layer.decay is None:
            loss = loss + mse_loss(codewords, seen.detach())
        left, total = left - codewords.detach(), total + codewords.detach()
        inputs.append(seen.detach())
    return total.flatten(1), torch.cat(indices, 1), loss / stages, inputs


@every_decay
@every_metric
@pytest.mark.parametrize(("stages", "groups"), [(3, 2), (2, 1)])
def test_values_loss_and_gradients(device, decay, metric, stages, groups):
    layer = started(device, decay=decay, metric=metric, groups=groups, commitment=0.4)
    before, x = copy.deepcopy(layer), vectors(30, 1, device).requires_grad_()
    quantized, indices, loss = layer(x, stages=stages)
    expected = by_definition(before, x, stages)
    torch.testing.assert_close((quantized, indices, loss), expected[:3])
    torch.testing.assert_close(
        torch.autograd.grad(loss, [x, *layer.parameters()]),
        torch.autograd.grad(expected[2], [x, *before.parameters()]),
    )
    assert_same(torch.autograd.grad(quantized, x, x)[0], x)
    assert_same(before.encode(x)[:, : stages * groups], indices)
    assert_same(before.decode(indices), quantized)
    assert_same(layer.counts[stages:], before.counts[stages:])


@every_decay
@every_metric
def test_second_derivatives_and_function_transforms(device, decay, metric):
    layer, x = started(device, decay=decay, metric=metric).eval(), vectors(3, 1, device)
    for transform in (torch.func.grad, partial(partial, torch.autograd.functional.hessian)):
        expected = transform(lambda x: by_definition(layer, x, 3)[2])(x)
        torch.testing.assert_close(transform(lambda x: layer(x)[2])(x), expected)


@every_metric
def test_the_codebook_is_the_moving_average_of_its_rows(device, metric):
    layer = started(device, decay=0.8, metric=metric)
    counts, sums = layer.counts.clone(), layer.codebook * layer.counts[..., None]
    for seed in range(1, 4):
        x = vectors(100, seed, device)
        _, indices, _, inputs = by_definition(layer, x, 3)
        members = nn.functional.one_hot(indices.view(100, 3, 2), 10).float()
        counts = 0.8 * counts + 0.2 * members.sum(0)
        sums = 0.8 * sums + 0.2 * torch.einsum("nsgk,sngd->sgkd", members, torch.stack(inputs))
        with torch.no_grad():
            layer(x)
    torch.testing.assert_close(layer.codebook, sums / counts[..., None])
    torch.testing.assert_close(layer.usage, counts / counts.sum(-1, keepdim=True))


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_channels_lie_along_any_axis(device, axis):
    last, layer = started(device), VectorQuantizer(DIM, 10, stages=3, groups=2, axis=axis)
    layer.to(device).load_state_dict(last.state_dict() | {"axis": torch.tensor(axis)})
    x = vectors(24, 1, device).view(2, 3, 4, DIM)
    mask = x[..., 0] > 0
    quantized, indices, loss = last(x, mask)
    decoded = layer.decode(indices)
    moved = layer(x.movedim(-1, axis).contiguous(), mask)
    assert_same(moved[:2], (decoded, indices))
    torch.testing.assert_close(moved[2], loss)  # summed in another order
    assert_same(decoded, quantized.movedim(-1, axis))


@every_decay
@every_metric
def test_a_padded_batch_is_as_its_unpadded_rows(device, decay, metric):
    padded, plain = (
        VectorQuantizer(DIM, 16, stages=2, decay=decay, metric=metric).to(device) for _ in "ab"
    )
    for seed in range(25):  # through the start, and through revivals after a shift
        x = vectors(40, seed, device) + 5 * (seed > 0)
        mask = torch.rand(40, device=device) < 0.7
        x = x.masked_fill(~mask[:, None], torch.nan).requires_grad_()
        (quantized, indices, loss), alone = padded(x, mask), plain(x[mask])
        torch.testing.assert_close((quantized[mask], indices[mask], loss), alone)
        assert not quantized[~mask].any()
        assert (indices[~mask] == -1).all()
        torch.testing.assert_close(
            torch.autograd.grad(loss + quantized.sum(), [x, *padded.parameters()]),
            torch.autograd.grad(alone[2] + alone[0].sum(), [x, *plain.parameters()]),
        )
    assert_same(padded.state_dict(), plain.state_dict())


def test_a_batch_with_no_rows_neither_starts_nor_changes_it(device):
    fresh, layer = VectorQuantizer(DIM, 4).to(device), started(device)
    x, before = vectors(5, 1, device), copy.deepcopy(layer.state_dict())
    for each in (fresh, layer):
        assert each(x, x[:, 0] > 99)[2] == each(x[:0])[2] == each(x / 0)[2] == 0
    assert_same(layer.state_dict(), before)
    for call in (fresh.encode, fresh.eval(), fresh.decode):
        with pytest.raises(RuntimeError, match="no codebook yet"):
            call(x)


@every_decay
@every_metric
def test_batches_smaller_than_the_codebook_fill_it(device, decay, metric):
    layer = VectorQuantizer(DIM, 100, decay=decay, metric=metric).to(device)
    x = vectors(10, 0, device)
    torch.testing.assert_close(layer(x)[0], normalize(x) if metric == "cosine" else x)
    # While it fills, two codewords may land on one row. The second is revived 80 calls later.
    for seeds, least in ((range(1, 12), 90), (range(12, 120), 98)):
        for seed in seeds:
            layer(vectors(10, seed, device))
        assert len(layer.encode(vectors(5000, 999, device)).unique()) >= least


def test_a_codebook_of_a_million(device):
    layer, x = VectorQuantizer(2, 2**20).to(device), vectors(8, 0, device)[:, :2]
    layer(x)
    layer(x + 9)
    assert_same(layer(x + 9)[0], x + 9)


@every_decay
def test_codewords_follow_data_that_moves_away(device, decay):
    layer = started(device, 32, decay=decay, stages=1)
    for seed in range(40):
        layer(vectors(200, seed, device) + 50)
    assert len(layer.encode(vectors(2000, 99, device) + 50)[:, 0].unique()) >= 31


def test_a_dead_codeword_moves_to_the_row_that_is_served_worst(device):
    layer, x = VectorQuantizer(1, 2).to(device), torch.zeros(8, 1, device=device)
    layer(x)  # two equal codewords, of which the second is never chosen
    x[5], x[2] = -3, -1
    layer(x)
    assert layer.codebook[0, 0, 1] == -3


def test_zero_rows_make_no_zero_codeword_under_cosine(device):
    layer = VectorQuantizer(DIM, 16, metric="cosine").to(device)
    for seed in range(20):
        layer(vectors(32, seed, device) * (torch.arange(32, device=device) < 4)[:, None])
        assert layer.codebook.any(-1).all()


@pytest.mark.parametrize("decay", [0.99, None])
def test_an_autoencoder_keeps_its_codewords_in_use(device, decay):
    encoder = nn.Sequential(nn.Linear(DIM, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)
    decoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, DIM)).to(device)
    layer = VectorQuantizer(8, 256, decay=decay).to(device)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, layer, decoder]).parameters(), 3e-3)
    for seed in range(500):
        x = vectors(256, seed, device)
        quantized, _, loss = layer(encoder(x))
        optimizer.zero_grad()
        (mse_loss(decoder(quantized), x) + loss).backward()
        optimizer.step()
    assert len(layer.encode(encoder(vectors(4096, 999, device))).unique()) > 230


@pytest.mark.parametrize("commitment", [0.0, 0.25])
def test_freezing_a_learned_codebook_leaves_the_gradient_of_the_input(device, commitment):
    layer = started(device, decay=None, commitment=commitment).eval()
    x = vectors(50, 1, device).requires_grad_()
    wanted = torch.autograd.grad(layer(x)[2], x)
    torch.testing.assert_close(torch.autograd.grad(layer.requires_grad_(False)(x)[2], x), wanted)


def test_the_output_and_the_loss_have_gradients_of_their_own(device):
    layer, x = started(device).eval(), vectors(50, 1, device).requires_grad_()
    mask, upstream = x[:, 0] > 0, torch.randn_like(x)
    quantized, _, loss = layer(x, mask)
    (passed,) = torch.autograd.grad(quantized, x, upstream, retain_graph=True)
    (pull,) = torch.autograd.grad(3 * loss, x, retain_graph=True)
    assert_same(passed, upstream * mask[:, None])
    (both,) = torch.autograd.grad([quantized, 3 * loss], x, [upstream, None])
    torch.testing.assert_close(both, passed + pull)

    rows = 2 * x
    quantized = layer(rows)[0]
    rows -= quantized.detach()
    assert_same(torch.autograd.grad(quantized, x, upstream)[0], 2 * upstream)


@every_decay
def test_a_step_is_the_same_in_any_memory_format_and_autograd_notices_it(device, decay):
    layer, x = started(device, decay=decay, groups=2), vectors(50, 1, device)
    other = copy.deepcopy(layer).to(memory_format=torch.channels_last)
    assert not other.codebook.is_contiguous()
    for each in (layer, other):
        product = (torch.ones((), device=device, requires_grad=True) * each.codebook).sum()
        each(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
    assert_same(layer.state_dict(), other.state_dict())


@every_decay
def test_a_step_reads_no_value_draws_nothing_and_makes_no_distance_matrix(device, decay):
    layer, x = started(device, 64, decay=decay), vectors(500, 1, device).requires_grad_()
    seed = torch.get_rng_state()
    with Watch() as watch:
        layer(x, x[:, 0] > 0)[2].backward()
    assert {"_quantize_stages", "_summarize_stages", "_follow_rows_in_place"} <= watch.names
    assert not watch.names & {"_local_scalar_dense", "nonzero", "index", "equal", "_unique2"}
    assert watch.largest == layer.stages * x.numel()
    assert_same(torch.get_rng_state(), seed)


@pytest.mark.cuda
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_step_does_not_wait_for_the_gpu(metric):
    layer, x = started("cuda", metric=metric), vectors(50, 1, "cuda").requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, x[:, 0] > 0)[2].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.calls == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@every_decay
@every_metric
def test_in_eval_mode_it_stands_still_scripts_and_exports(device, decay, metric):
    layer, x = started(device, decay=decay, metric=metric).eval(), vectors(9, 1, device)
    before, arguments = copy.deepcopy(layer.state_dict()), (x, x[:, 0] > 0, 2)
    script, expected = torch.jit.script(layer), layer(*arguments)
    for twin in (script, torch.export.export(layer, arguments).module()):
        torch.testing.assert_close(twin(*arguments), expected)
    torch.testing.assert_close(script.decode(script.encode(x)), layer(x)[0])
    assert_same(layer.state_dict(), before)
    with pytest.raises(torch.jit.Error, match="cannot train"):
        script.train()(x)


def test_decay_changes_between_floats_alone():
    layer, by_gradient = started("cpu", decay=0.5), started("cpu", decay=None)
    other = VectorQuantizer(DIM, 10, stages=3, groups=2)
    other.load_state_dict(layer.state_dict())
    assert (other.decay, from_state_dict(by_gradient.state_dict()).decay) == (0.5, None)
    with pytest.raises(RuntimeError, match="it has decay=None"):
        other.load_state_dict(by_gradient.state_dict())
    for module, decay in ((layer, None), (by_gradient, 0.5)):
        with pytest.raises(AttributeError, match="decay is fixed"):
            module.decay = decay


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it, x: VectorQuantizer(DIM, 4, groups=5), "groups must divide dim=12"),
        (lambda it, x: VectorQuantizer(DIM, 0), "codebook_size must be at least 1"),
        (lambda it, x: VectorQuantizer(DIM, 4, decay=1), "decay must be None, or"),
        (lambda it, x: VectorQuantizer(DIM, 4, metric="ip"), 'metric must be "l2" or "cosine"'),
        (lambda it, x: VectorQuantizer(DIM, 4, process_group=0), "process_group must be"),
        (lambda it, x: it(x.T), r"12 channels along axis=-1, got shape \[12, 5\]"),
        (lambda it, x: it(x.cfloat()), "x must be real"),
        (lambda it, x: it(x, x[:, 0]), "mask must be bool"),
        (lambda it, x: it(x, x > 0), "mask must have the shape"),
        (lambda it, x: it(x, stages=4), "stages must be 1 to 3, got 4"),
        (lambda it, x: it(x, stages=1.0), "stages must be an integer"),
        (lambda it, x: it.decode(x[:, :2]), "indices must hold int64"),
        (lambda it, x: it.decode([0, 0, 0]), "indices must end in 2 for each"),
        (lambda it, x: it.decode([10, 0]), "indices must be -1 to 9, got 10"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(call, message):
    layer = started("cpu")
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(layer, vectors(5, 1))
    assert_same(layer.state_dict(), before)
