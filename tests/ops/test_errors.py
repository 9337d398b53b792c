"""A bad argument raises an error that names it, what was expected and what came."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torchpq
from ops.samples import OPS, PUBLIC_OPS, call, changed, every_op, sample, tensors_in
from ops.test_index_searches import INDEX_SEARCHES

SEARCHES = ["knn", "pq_search", "ivfpq_search", "hamming_topk", "_probe_and_search"]
SEARCHES += INDEX_SEARCHES
SCALAR = ["sq_encode", "sq_decode", "_search_scalar_codes"]
CACHE = ["_attend_to_cache"]
ATTENTION = ["pq_attention", *CACHE]
REFINING = ["_search_pq_codes", "_search_bits", "_refine"]
WITH_CODEBOOK = ["pq_encode", "pq_decode", "adc_table", "pq_search", "ivfpq_search"]
WITH_CODES = ["pq_decode", "unpack_codes", "adc_scan", "pq_search", "ivfpq_search"]
WITH_QUERIES = ["adc_table", "knn", "pq_search", "ivfpq_search"]

# The ops, the argument, how to spoil it, and the message.
FAULTS = [
    (WITH_QUERIES, "queries", lambda x: x[:, :15], r"queries must .* of 16 .* got float32 \[4, 15"),
    (WITH_QUERIES, "queries", torch.Tensor.double, r"queries must .*\.float\(\).* got float64"),
    (WITH_QUERIES, "metric", lambda _: "cosine", 'metric must be "l2" or "ip", got "cosine"'),
    (WITH_CODEBOOK, "codebook", lambda x: x[0], r"codebook must .*\[M, K, dsub\], got .*\[256, 4"),
    (WITH_CODEBOOK, "codebook", lambda x: x[:, :100], r"codebook must .*2\*\*bits.* \[4, 100, 4"),
    (WITH_CODEBOOK, "codebook", lambda x: x[:0], r"codebook must have M >= 1.* \[0, 256, 4"),
    (WITH_CODEBOOK, "codebook", lambda x: x[..., :0], r"codebook must have dsub >= 1"),
    (WITH_CODES, "codes", lambda x: x[:, :3], r"codes must .* of 4 .* got uint8 \[\d+, 3\]"),
    (WITH_CODES, "codes", torch.Tensor.long, "codes must be uint8, got int64"),
    (SEARCHES, "k", lambda _: -1, "k must be at least 0, got -1"),
    (SEARCHES, "k", lambda _: 10**15, "out of memory"),  # too much even to overcommit
    (SEARCHES, "mask", lambda x: x[1:], r"mask must be bool \[300\].* got bool \[299\]"),
    (SEARCHES, "mask", torch.Tensor.float, "mask must be bool .* got float32"),
    (["pq_encode"], "x", lambda x: x.T, r"x must .* of 16 .* \[16, 4\].*pass its \.T"),
    (["pq_encode", "l2norm", "argmax", "lsh_encode"], "x", torch.Tensor.long, "x must .* int64"),
    (["pq_encode", "l2norm", "argmax", "lsh_encode"], "x", torch.sum, r"x must .* float32 \[\]"),
    (["argmax"], "x", lambda x: x[:, :0], r"x must .* D >= 1, got float32 \[4, 0\]"),
    (["pack_codes", "unpack_codes"], "bits", lambda _: 0, "bits must be 1 to 16, got 0"),
    (["pack_codes", "unpack_codes"], "bits", lambda _: 17, "bits must be 1 to 16, got 17"),
    (["pack_codes"], "indices", torch.Tensor.float, "indices must hold integers.* got float32"),
    (["unpack_codes"], "m", lambda _: 0, "m must be 1 to .* got 0"),
    (["adc_scan"], "table", lambda x: x[0], r"table must .*Q, M, K\], got float32 \[4, 256\]"),
    (["knn"], "points", lambda x: x[0], r"points must have shape \[N, D\].* \[16\]"),
    (["ivfpq_search"], "probes", lambda x: x[1:], r"probes must .* got int64 \[3, 4\]"),
    (["ivfpq_search"], "probes", torch.Tensor.float, "probes must hold integers.* got float32"),
    (["ivfpq_search"], "centroids", lambda x: x[:, 1:], r"centroids must .* of 16 .*\[5, 15\]"),
    (["ivfpq_search"], "list_ends", lambda x: x[1:], r"list_ends must .* of 5 .* int64 \[4\]"),
    (["_probe_and_search"], "ids", lambda x: x[1:], r"ids must .* of 300 .* int64 \[299\]"),
    (["_probe_and_search"], "nprobe", lambda _: -1, "nprobe must be at least 0, got -1"),
    (INDEX_SEARCHES, "ids", lambda x: x[1:], r"ids must .* of 300 .* int64 \[299\]"),
    (INDEX_SEARCHES, "count", lambda _: -1, "count must be 0 to 300, got -1"),
    (["_search_pq_codes"], "refine", lambda _: -1, "refine must be at least 0, got -1"),
    (REFINING, "vectors", torch.Tensor.float, "vectors must be float16 or uint8 .* got float32"),
    (REFINING, "vector_scales", lambda x: x[1:], r"vector_scales must .* of 300 .* \[299\]"),
    (REFINING, "vector_center", lambda x: x[1:], r"vector_center must .* of 16 .* \[15\]"),
    (["_refine"], "rows", lambda x: x[1:], r"rows must .* got int64 \[3, 50\]"),
    (["_rotate"], "x", lambda x: x[:, 1:], r"x must .* of 16 .* got float32 \[4, 15\]"),
    (SCALAR, "bits", lambda _: 5, "bits must be 4 or 8, got 5"),
    (SCALAR[1:], "codes", lambda x: x[:, 1:], r"codes must .* of 8 .* got uint8 \[\d+, 7\]"),
    (SCALAR[1:], "scales", lambda x: x[1:], "scales must have one entry for each row of codes"),
    (["sq_decode"], "dim", lambda _: 0, "dim must be 1 to .* got 0"),
    (["sq_encode"], "x", lambda x: x[:, :0], r"x must .* D >= 1, got float32 \[4, 0\]"),
    (ATTENTION, "queries", lambda x: x[:, :3], r"queries must have a multiple of 2 .*\[4, 3, 1"),
    (ATTENTION, "queries", lambda x: x[..., 1:], r"queries must .* of 16 .*\[4, 4, 1, 15\]"),
    (ATTENTION, "key_codes", lambda x: x[1:], r"key_codes must .*\[4, 2, 300, 4\], got .*\[3, 2"),
    (ATTENTION, "key_codes", lambda x: x[..., 1:], r"key_codes must .* got .*\[4, 2, 300, 3\]"),
    (ATTENTION, "value_codes", lambda x: x[:, :, 1:], r"value_codes must .* got .*\[4, 2, 299"),
    (ATTENTION, "key_codebook", lambda x: x[:0], r"key_codebook must .* H >= 1, got"),
    (ATTENTION, "value_codebook", lambda x: x[:1], r"value_codebook must .* H = 2 .* got"),
    (ATTENTION, "value_codebook", lambda x: x[:, :, 1:], r"value_codebook must .*2\*\*bits"),
    (ATTENTION, "ends", lambda x: x[1:], r"ends must .* of 4 .* int64 \[3\]"),
    (ATTENTION, "scale", lambda _: float("nan"), "scale must be finite, got nan"),
    (CACHE, "key_basis", lambda x: x[:, 1:], r"key_basis must .*\[2, 16, 16\], got .*\[2, 15, 16"),
    (CACHE, "values", lambda x: x[:, :, 1:], r"values must .*\[4, 2, 9, 6\], got .*\[4, 2, 8, 6"),
    (CACHE, "sees", lambda x: x[1:], r"sees must .*\[4, 1, 9\], got bool \[3, 1, 9\]"),
    (["hamming_topk"], "queries", lambda x: x[:, 1:], r"queries must .* of 4 .* uint8 \[4, 3\]"),
    (["hamming_topk"], "codes", torch.Tensor.char, r"got int8.*\(codes.short\(\) \+ 128\).byte"),
]


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        pytest.param(op, name, spoil, message, id=f"{op}-{name}-{number}")
        for number, (ops, name, spoil, message) in enumerate(FAULTS)
        for op in ops
    ],
)
def test_bad_argument(op, name, spoil, message, device):
    arguments = sample(op, device)
    with pytest.raises(RuntimeError, match=message):
        call(op, arguments | {name: spoil(arguments[name])})
    call(op, arguments)[0].cpu()  # The device still works.


@every_op
def test_a_tensor_of_the_wrong_rank_or_dtype_never_crashes(op):
    arguments = sample(op, "cpu")
    for name, tensor in tensors_in(arguments).items():
        has_any_rank = (op, name) == ("_take_rows", "ids")
        for wrong in (tensor.flatten()[0], tensor.to(torch.complex64))[has_any_rank:]:
            with pytest.raises(RuntimeError, match=f"torchpq::{op}: .*{name}"):
                call(op, arguments | {name: wrong})


def test_batches_that_do_not_broadcast(device):
    table, codes = sample("adc_scan", device).values()
    with pytest.raises(RuntimeError, match=r"must broadcast, got .*\[2, 4, 4, 256\] .*\[3, 300"):
        torch.ops.torchpq.adc_scan(table.expand(2, -1, -1, -1), codes.expand(3, -1, -1))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("ivfpq_search", "probes", 5),
        ("ivfpq_search", "probes", -2),
        ("ivfpq_search", "list_starts", -1),
        ("ivfpq_search", "list_starts", 301),
        ("ivfpq_search", "list_ends", -1),
        ("ivfpq_search", "list_ends", 301),
        ("pq_attention", "starts", -1),
        ("pq_attention", "starts", 301),
        ("pq_attention", "ends", -1),
        ("pq_attention", "ends", 301),
        ("pack_codes", "indices", 32),
        ("pack_codes", "indices", -1),
    ],
)
def test_bad_value_raises_on_the_cpu(op, name, value):
    arguments = sample(op, "cpu")
    arguments[name][:] = value
    with pytest.raises(RuntimeError, match=f"{name}.*{value}"):
        call(op, arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("op", [op for op in OPS if len(tensors_in(sample(op, "cpu"))) > 1])
def test_mixed_devices(op):
    arguments = sample(op, "cuda")
    for name, tensor in tensors_in(arguments).items():
        with pytest.raises(RuntimeError, match=r"must be on (cpu|cuda:0) like .* got (cpu|cuda:0)"):
            call(op, arguments | {name: tensor.cpu()})


@pytest.mark.parametrize(
    ("op", "name", "spoil"),
    [
        pytest.param(op, name, spoil, id=f"{op}-{name}-{number}")
        for number, (ops, name, spoil, message) in enumerate(FAULTS)
        for op in ops
        if message != "out of memory"
    ],
)
def test_a_fake_kernel_refuses_what_the_real_one_does(op, name, spoil):
    arguments = sample(op, "cpu")
    arguments[name] = spoil(arguments[name])
    with FakeTensorMode() as mode, pytest.raises(RuntimeError, match=f"torchpq::{op}: {name} must"):
        call(op, changed(arguments, mode.from_tensor))


@every_op
def test_one_argument_on_the_meta_device_is_named(op, device):
    arguments = sample(op, device)
    tensors = tensors_in(arguments)
    for name in tensors if len(tensors) > 1 else []:
        with pytest.raises(RuntimeError, match=f"{op}: {name} must be on {device}.* got meta"):
            call(op, arguments | {name: tensors[name].to("meta")})
    shapes = [(x.shape, x.dtype) for x in call(op, changed(arguments, lambda x: x.to("meta")))]
    assert shapes == [(x.shape, x.dtype) for x in call(op, arguments)]


@pytest.mark.parametrize("op", [op for op in SEARCHES if op in PUBLIC_OPS])
def test_a_twin_names_a_k_beyond_int64(op):
    with pytest.raises(ValueError, match=r"k must be below 2\*\*63"):
        call(op, sample(op, "cpu") | {"k": 2**70}, torchpq)
