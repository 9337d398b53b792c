"""On CUDA every op keeps to torch's stream and allocator, and never waits for the GPU."""

import pytest
import torch

import reference
from ops.checks import assert_within
from ops.inputs import random_bytes
from ops.samples import call, call_reference, every_op, every_size, sample, tensors_in
from ops.scans import cuda_scan
from ops.searches import Search, assert_queries, search_arguments

pytestmark = pytest.mark.cuda
SCRATCH_LIMIT = 2**30


@pytest.fixture(params=["fastest", "bounded"])
def either_scan(request):
    with cuda_scan(request.param):
        yield


def overwrite(arguments, others):
    for name, tensor in tensors_in(arguments).items():
        tensor.copy_(others[name])


@every_size
@every_op
def test_graph_replays_on_new_inputs(op, size, either_scan):
    arguments, others = sample(op, "cuda", size), sample(op, "cuda", size)
    wanted = call(op, others)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(
        torch.cuda.Stream()
    ):  # torch.cuda.graph would empty the cache each time.
        graph.capture_begin()
        try:
            outputs = call(op, arguments)
        finally:
            graph.capture_end()
    graph.replay()
    overwrite(arguments, others)
    graph.replay()
    assert_within(outputs, wanted)


@every_size
@every_op
def test_side_stream(op, size, either_scan):
    arguments, others = sample(op, "cuda", size), sample(op, "cuda", size)
    wanted = call(op, others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call(op, arguments)  # Fills this stream's cache: a new allocation might synchronise.
        torch.cuda._sleep(10_000_000)
        overwrite(arguments, others)
        assert_within(call(op, arguments), wanted)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
@every_size
@every_op
def test_stale_memory_is_never_read(op, size, byte, either_scan):
    arguments = sample(op, "cuda", size)
    wanted = call(op, arguments)
    # Scratch comes from the blocks that the call above has just handed back.
    stale = [
        torch.full((2**power,), byte, dtype=torch.uint8, device="cuda")
        for power in range(27, 8, -1)
        for _ in range(4)
    ]
    del stale
    assert_within(call(op, arguments), wanted)


def call_within_scratch_limit(op, *arguments):
    torch.cuda.reset_peak_memory_stats()
    outputs = getattr(torch.ops.torchpq, op)(*arguments)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch <= SCRATCH_LIMIT, f"{scratch / 2**20:.0f} MiB of scratch"
    return outputs


@pytest.mark.parametrize(
    "case",
    [
        Search(40_000, 300_000, 4, 4, data="normal", lists=64, nprobe=32, layout="skewed"),
        Search(10_000, 30_000, 4, 4, k=10_000),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", ["knn", "pq_search", "ivfpq_search"])
def test_search_scratch_is_tiled(op, case):
    arguments = search_arguments(op, case, "l2", "cuda")
    found = call_within_scratch_limit(op, *arguments)
    assert_queries(op, arguments, found, torch.linspace(0, case.q - 1, 50, device="cuda").long())


@pytest.mark.parametrize(("q", "n", "k"), [(40_000, 300_000, 10), (10_000, 30_000, 10_000)])
def test_hamming_scratch_is_tiled(q, n, k):
    queries, codes = random_bytes(q, 32).cuda(), random_bytes(n, 32).cuda()
    distances, rows = call_within_scratch_limit("hamming_topk", queries, codes, k)
    some = torch.linspace(0, q - 1, 50, device="cuda").long()
    assert_within((distances[some], rows[some]), reference.hamming_topk(queries[some], codes, k))


def test_encode_scratch_is_tiled():
    x = torch.randint(-9, 9, (6_000_000, 128), dtype=torch.float16, device="cuda")
    codebook = torch.randint(-9, 9, (64, 16, 2), dtype=torch.float32, device="cuda")
    codes = call_within_scratch_limit("pq_encode", x, codebook)
    assert_within(codes[::9973], reference.pq_encode(x[::9973], codebook))


WILD = [-(2**63), -(2**31), -2, 2**31, 2**32 + 1, 2**63 - 1]


@every_size
@pytest.mark.parametrize("name", ["probes", "list_starts", "list_ends"])
def test_wild_values_are_clamped(name, size, either_scan):
    arguments = sample("ivfpq_search", "cuda", size)
    wanted = call("ivfpq_search", arguments)
    spared = (arguments["probes"] != 0).all(1)
    for value in WILD:
        wild = arguments[name].clone()
        wild[arguments["probes"] == 0 if name == "probes" else 0] = value
        scores, rows = call("ivfpq_search", arguments | {name: wild})
        assert ((rows >= -1) & (rows < len(arguments["codes"]))).all(), value
        assert_within((scores[spared], rows[spared]), [x[spared] for x in wanted], 0, f"{value=}")


def test_pack_codes_clamps():
    codes = torch.ops.torchpq.pack_codes(torch.tensor([-1, 3, 99, 2], device="cuda"), 4)
    assert codes.tolist() == [0x30, 0x2F]


@every_op
def test_runs_on_the_inputs_gpu(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = sample(op, "cuda:1", "many")
    outputs = call(op, arguments)
    assert all(x.device.index == 1 for x in outputs)
    assert_within(outputs, call_reference(op, arguments), 1e-6)
