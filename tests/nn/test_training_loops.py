"""A VectorQuantizer in the loops that people train with."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from nn.helpers import DIM, assert_same, vectors
from ranks import run_ranks, serve_rank
from torchpq.nn import VectorQuantizer

every_decay = pytest.mark.parametrize("decay", [0.5, None])
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Autoencoder(nn.Module):
    def __init__(self, device, decay=0.5, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = nn.Linear(DIM, 8), nn.Linear(8, DIM)
        self.quantizer = VectorQuantizer(8, 16, stages=2, groups=2, decay=decay, **settings)
        self.to(device)

    def forward(self, x, mask=None):
        quantized, _, loss = self.quantizer(self.encoder(x), mask)
        return loss + (self.decoder(quantized) - x).square().sum() / 100


def batch(seed, device, rows=12):
    """So few rows that the second and third batch revive codewords."""
    return vectors(rows, seed, device).requires_grad_()


def train(model, call, device, seeds=range(4), calls=1):
    """The losses and the final state, with `calls` batches to a backward."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for seed in seeds:
        optimizer.zero_grad()
        losses.append(sum(call(batch(seed + 100 * turn, device)) for turn in range(calls)))
        losses[-1].backward()
        optimizer.step()
    return losses, model.state_dict()


def plain_run(device, decay, calls=1, **settings):
    model = Autoencoder(device, decay, **settings)
    return train(model, model, device, calls=calls)


@every_decay
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_leaves_its_arithmetic_in_float32(device, decay, dtype):
    layer, twin = (Autoencoder(device, decay).quantizer for _ in "ab")
    for seed in range(3):
        x = vectors(50, seed, device)[:, :8].to(dtype)
        with torch.autocast(device, dtype):
            outputs = layer(x)
        quantized, indices, loss = twin(x.float())
        assert_same(outputs, (quantized.to(dtype), indices, loss))
    assert_same(layer.state_dict(), twin.state_dict())


def test_a_model_cast_to_bfloat16_keeps_its_averages_in_float32(device):
    layer = VectorQuantizer(1, 1, decay=0.999).to(device, torch.bfloat16)
    x = torch.ones(4, 1, device=device, dtype=torch.bfloat16)
    for value in [1] * 60 + [1 + 2**-7] * 20:  # each step is far below bfloat16's resolution
        quantized = layer(x * value)[0]
    assert (quantized.dtype, layer.usage.dtype) == (torch.bfloat16, torch.float32)
    assert layer.codebook.item() == pytest.approx(1 + 2**-9, abs=2e-4)


def test_a_codebook_that_is_a_parameter_is_cast_and_trains(device):
    model = Autoencoder(device, None).bfloat16()
    losses, state = train(model, lambda x: model(x.bfloat16()), device, [0] * 30)
    assert losses[-1] < 0.8 * losses[0]
    assert (
        state["quantizer.codebook"].dtype == model.quantizer.codebook.grad.dtype == torch.bfloat16
    )
    assert state["quantizer.counts"].dtype == torch.float32


@every_decay
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_gradients_accumulate_over_calls_and_over_backwards(device, decay, metric):
    together, apart = (Autoencoder(device, decay, metric=metric) for _ in "ab")
    sum(together(batch(seed, device)) for seed in range(3)).backward()
    for seed in range(3):
        apart(batch(seed, device)).backward()
    torch.testing.assert_close(*([p.grad for p in it.parameters()] for it in (together, apart)))
    assert_same(together.state_dict(), apart.state_dict())
    assert together.quantizer.calls == 3


@every_decay
@both_checkpoints
@pytest.mark.parametrize(("calls", "metric"), [(1, "l2"), (3, "l2"), (1, "cosine")])
def test_a_recomputation_repeats_its_call_and_updates_nothing(
    device, decay, reentrant, calls, metric
):
    model, seen = Autoencoder(device, decay, metric=metric), []
    model.quantizer.register_forward_pre_hook(lambda *_: seen.append(1))
    run = train(model, partial(checkpoint, model, use_reentrant=reentrant), device, calls=calls)
    torch.testing.assert_close(run, plain_run(device, decay, calls, metric=metric))
    assert (len(seen), model.quantizer.calls) == (8 * calls, 4 * calls)


@both_checkpoints
def test_a_recomputation_finds_its_call_among_others(device, reentrant):
    def gradient(wrap):
        model, x = Autoencoder(device), batch(1, device)
        wrap(model, batch(0, device))  # a step that is given up
        loss = wrap(model, x)
        with torch.no_grad():
            model(batch(2, device))
        loss.backward(retain_graph=True)
        wrap(model, batch(3, device)).backward()
        loss.backward()
        return x.grad

    assert_same(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda f, x: f(x)))


@both_checkpoints
def test_checkpointed_calls_that_look_alike_are_refused(device, reentrant):
    model, x = Autoencoder(device), batch(0, device)
    loss = sum(checkpoint(model, x, use_reentrant=reentrant) for _ in "ab")
    with pytest.raises(RuntimeError, match="cannot tell which one"):
        loss.backward()


@every_decay
@pytest.mark.parametrize(
    "backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_it_compiles_into_one_graph_from_the_first_batch(device, decay, backend_name):
    model = Autoencoder(device, decay)
    run = train(model, torch.compile(model, fullgraph=True, backend=backend_name), device)
    torch.testing.assert_close(run, plain_run(device, decay))


def test_a_checkpoint_within_compile_runs_eagerly_or_is_refused(device):
    model = Autoencoder(device)

    def call(x):
        return checkpoint(model, x, use_reentrant=False)

    run = train(model, torch.compile(call, backend="aot_eager"), device)
    torch.testing.assert_close(run, plain_run(device, 0.5))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"(?i)side.?effect"):
        torch.compile(call, backend="aot_eager", fullgraph=True)(batch(0, device))


def test_a_checkpoint_around_compile_is_refused(device):
    model = Autoencoder(device)
    model(batch(0, device))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    loss = checkpoint(compiled, batch(1, device), use_reentrant=False)
    with pytest.raises(RuntimeError, match="would update it twice"):
        loss.backward()
    assert model.quantizer.calls == 2


@every_decay
def test_a_run_resumes_to_the_same_bits(device, decay):
    model, resumed, file = Autoencoder(device, decay), Autoencoder(device, decay), io.BytesIO()
    torch.save(train(model, model, device, range(2))[1], file)
    expected = train(model, model, device, range(2, 40))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(train(resumed, resumed, device, range(2, 40)), expected)


@every_decay
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_rows_that_are_not_finite_never_reach_the_codebook(device, decay, metric):
    layer, clean = (Autoencoder(device, decay, metric=metric).quantizer for _ in "ab")
    for seed in range(4):
        x = vectors(15, seed, device)[:, :8]
        x[:3, 2] = torch.tensor([torch.nan, -torch.inf, 3e38])
        (quantized, indices, loss), expected = layer(x), clean(x[3:])
        torch.testing.assert_close((quantized[3:], indices[3:], loss), expected)
        assert quantized[:2, 2].isnan().all()
        assert (indices[:3] == -1).all()
        if decay is None:
            (loss + expected[2]).backward()
            torch.testing.assert_close(layer.codebook.grad, clean.codebook.grad)
    assert_same(layer.state_dict(), clean.state_dict())


def assert_ranks_agree(layer):
    for own in (layer.codebook.detach(), *layer.buffers()):
        first = own.clone()
        dist.broadcast(first, 0)
        assert_same(own, first)


def uneven_batches(device):
    rank = dist.get_rank()
    for decay in (0.5, None):
        model = Autoencoder(device, decay)
        wrapped, optimizer = (
            DistributedDataParallel(model),
            torch.optim.SGD(model.parameters(), 0.05),
        )
        alone, inputs = Autoencoder(device, decay, sync=False).quantizer, []
        model.encoder.register_forward_hook(
            lambda *call, kept=inputs: kept.append(call[2].detach())
        )
        for seed, sizes in enumerate([(0, 9), (7, 3), (20, 0), (0, 0), (1, 30), (5, 5)]):
            # A rank with no rows has a wholly masked batch, or an empty one.
            x = vectors(sizes[rank] + 4 * (seed != 2), 2 * seed + rank, device)
            optimizer.zero_grad()
            call = (
                partial(checkpoint, wrapped.module, use_reentrant=False) if seed == 5 else wrapped
            )
            call(x, torch.arange(len(x), device=device) < sizes[rank]).backward()
            everyones = [None, None]
            dist.all_gather_object(everyones, inputs[-1][: sizes[rank]])
            alone(torch.cat(everyones))
            for own, expected in zip(
                model.quantizer._learned().values(), alone._learned().values(), strict=True
            ):
                torch.testing.assert_close(own, expected)
            if seed < 5:
                optimizer.step()
                alone.codebook.data.copy_(model.quantizer.codebook)
            assert_ranks_agree(model.quantizer)


def other_arrangements(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank, mesh = dist.get_rank(), init_device_mesh(device, (2,))
    layer = VectorQuantizer(DIM, 16, stages=3).to(device)
    for seed in range(3):  # each rank drops other stages
        layer(vectors(10, 2 * seed + rank, device), stages=1 + (seed + rank) % 3)
        assert_ranks_agree(layer)
    assert layer.usage.any(-1).all()

    eager, x = copy.deepcopy(layer), vectors(10, 9 + rank, device)
    torch.testing.assert_close(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x), eager(x)
    )
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())

    own = [dist.new_group([number]) for number in range(2)][rank]
    layer = copy.deepcopy(VectorQuantizer(DIM, 4, process_group=own).to(device))
    assert (layer.process_group, pickle.loads(pickle.dumps(layer)).process_group) == (own, None)
    assert_same(layer(x), VectorQuantizer(DIM, 4, sync=False).to(device)(x))

    model = fully_shard(Autoencoder(device), mesh=mesh)
    train(model, model, device, [rank, 2 + rank])
    assert_ranks_agree(model.quantizer)
    with pytest.raises(RuntimeError, match="put it into ignored_params"):
        fully_shard(Autoencoder(device, None), mesh=mesh)(x)
    model = Autoencoder(device, None)
    fully_shard(model, mesh=mesh, ignored_params={model.quantizer.codebook})(x).backward()
    assert model.quantizer.codebook.any()
    assert_ranks_agree(model.quantizer)


@pytest.mark.slow
@pytest.mark.parametrize("function", [uneven_batches, other_arrangements])
def test_two_ranks_keep_one_codebook(function):
    run_ranks(function, 2, "gloo")


if __name__ == "__main__":
    serve_rank(globals())
