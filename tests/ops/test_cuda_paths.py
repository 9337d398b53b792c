"""A small case for each path through the CUDA kernels. `make sanitize` runs these."""

import re
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torchpq
from ops import cuda_filters as filtered
from ops import test_codec as codec
from ops import test_cuda_hard_data as hard
from ops import test_hamming as hamming
from ops import test_refine as refine
from ops import test_rows as rows
from ops import test_scalar_codec as scalar
from ops import test_storage as storage
from ops import test_training as training
from ops.checks import FLOATS
from ops.filters import KINDS, SHAPES
from ops.inputs import METRICS
from ops.scans import cuda_scan
from ops.searches import Search, check_probe_and_search, check_search
from ops.test_attention import (
    Attention,
    check_attention,
    check_tiles_with_float32_codebooks,
    has_panels,
)
from ops.test_cache_attention import check_cache_attention
from ops.test_codec import Codec
from ops.test_hamming import Hamming
from ops.test_index_searches import ROWS, check_index_search

pytestmark = pytest.mark.cuda
PATHS = {}


def path(scan, check, *arguments, shows=()):
    """`shows` names counts that must be above 0."""
    name = "-".join([scan, check.__name__, *map(str, arguments)]).replace("torch.", "")
    PATHS[name] = scan, partial(check, *arguments, "cuda"), {scan, *shows} - {"fastest"}


def searches(scan, ops, *cases, shows=()):
    for number, case in enumerate(cases):
        for turn, op in enumerate(ops):
            path(scan, check_search, op, case, ("l2", "ip")[(number + turn) % 2], shows=shows)


CODED = ["pq_search", "ivfpq_search"]
EVERY = ["knn", *CODED]

# Each decoder, in one to four steps and against each size of product, and then in tiles of rows.
searches(
    "bounded",
    CODED,
    Search(9, 701, 32, 4, mask="half"),
    Search(20, 701, 32, 1),
    Search(60, 701, 31, 2, shift=True, mask="half"),
    Search(90, 701, 48, 2),
    Search(150, 701, 32, 4),
    Search(40, 701, 25, 4, bits=10),
    Search(40, 701, 12, 8),
    Search(40, 701, 5, 12, bits=6),
    Search(40, 701, 64, 2, bits=4),
    shows=["query_tiles", "rescored"],
)
searches(
    "bounded",
    CODED,
    Search(70, 701, 160, 1),
    Search(300, 701, 128, 2, mask="half"),
    Search(70, 701, 125, 4, bits=6),
    Search(300, 701, 96, 8),
    Search(70, 301, 96, 16, bits=5),
    Search(20, 101, 99, 32, bits=3),
    Search(20, 101, 99, 64, bits=2),
    shows=["row_tiles", "rescored"],
)
# The same with a table in slices, of which the last may be short.
searches(
    "bounded",
    CODED,
    Search(20, 9001, 256, 1),
    Search(60, 9001, 128, 2, mask="half"),
    Search(20, 9001, 129, 2, shift=True),
    Search(40, 9001, 96, 4, data="normal"),
    Search(40, 9001, 48, 4, bits=9),
    Search(60, 9001, 33, 8, mask="half"),
    Search(20, 9001, 96, 8, bits=7),
    Search(40, 9001, 192, 4, bits=4),
    Search(20, 9001, 96, 16),
    shows=["sliced", "rescored"],
)
searches("bounded", ["pq_search"], Search(100, 150_001, 32, 8, data="normal"), shows=["sliced"])
for metric in METRICS:
    case = Search(20, 9001, 40, 8, data="normal")
    path("bounded", check_index_search, ROWS[0], "inverted", case, metric, shows=["sliced"])
for dtype in FLOATS:
    for scan in ("exact", "bounded"):
        widths = [(3, 11), (16, 4), (33, 7), (40, 8)]
        searches(scan, ["knn"], *(Search(30, 701, m, dsub, dtype=dtype) for m, dsub in widths))
# Sparse samples, each way to rescore, and queries that are handed back.
searches(
    "bounded",
    EVERY,
    Search(1100, 3001, 8, 4, data="normal"),
    Search(70, 20_001, 32, 1, k=100, data="normal"),
    Search(70, 20_001, 16, 2, k=1500),
    *(Search(300, 12_001, 40, 8, k=2, data=kind) for kind in ("normal", "duplicates")),
    shows=["rescored"],
)
searches("bounded", EVERY, Search(2000, 60_001, 8, 4, data="normal"), shows=["sampled"])
searches("bounded", ["pq_search"], Search(70, 20_001, 16, 2, k=1000), shows=["rescored_by_table"])
handed_back = [Search(40, 9001, 8, 4, data=kind, mask="half") for kind in ("equal_rows", "nan")]
searches("bounded", EVERY, *handed_back, shows=["fell_back"])
searches("bounded", ["ivfpq_search"], Search(4, 9001, 4, 4, lists=33_000, nprobe=99))
for lists in (6, 2100):  # too many pairs for one block to count
    path(
        "bounded", check_index_search, "pq", "inverted", Search(2500, 3001, 8, 4, lists=lists), "l2"
    )
# Each scorer of the exact scan, and each way to select.
searches(
    "exact",
    CODED,
    Search(2, 5001, 32, 4),
    Search(2, 5001, 64, 3, mask="half"),
    Search(2, 5001, 16, 4),
    Search(2, 5001, 32, 2, bits=4),
    Search(2, 5001, 7, 20, bits=6, shift=True),
    Search(2, 40, 8, 4, bits=12),
    Search(2, 40, 5, 3, bits=16),
    Search(1, 60_001, 4, 2, k=100, data="normal"),
    Search(2, 9001, 4, 2, k=2049, data="equal_rows"),
)
searches("exact", CODED, Search(1, 20_001, 4, 2, k=17_000), shows=["later_rounds"])
searches("exact", ["ivfpq_search"], Search(300, 701, 4, 2, lists=50, nprobe=40, probes="untidy"))
for scan in ("exact", "bounded"):
    path(scan, check_probe_and_search, Search(20, 701, 8, 4, k=600), "l2")
    for kind in ROWS:
        for layout, metric in (("flat", "l2"), ("centred", "ip"), ("inverted", "l2")):
            path(scan, check_index_search, kind, layout, Search(20, 701, 8, 4), metric)
    for kind in ROWS[2:]:
        for m, dsub in ((3, 11), (16, 4), (12, 8), (32, 4), (33, 7), (40, 8)):
            path(scan, check_index_search, kind, "inverted", Search(70, 701, m, dsub), "ip")
    for kind in ROWS:
        for layout in ("flat", "inverted"):
            path(scan, check_index_search, kind, layout, Search(20, 701, 8, 4), "cosine")
    # The cosine with each scorer, and a probing with stored grades.
    for dtype in FLOATS:
        for layout in ("flat", "inverted"):
            case = Search(20, 3001, 40, 8, data="normal", dtype=dtype)
            path(scan, check_index_search, "points", layout, case, "cosine")
        searches(
            scan,
            ["knn"],
            Search(3, 3001, 40, 8, dtype=dtype),
            shows=["stored_distances"] * (scan == "exact"),
        )
    for case in (
        Search(70, 20_001, 32, 2, k=1000),
        Search(70, 20_001, 16, 2, k=1000),
        Search(9, 40, 8, 4, bits=12),
    ):
        path(scan, check_index_search, "pq", "flat", case, "cosine")
# Each loader of the integer scan, each size of tile and of block, and its second round.
for kind in ROWS[2:]:
    for number, dim in enumerate((7, 24, 48, 384, 1024, 3072)):
        case = Search(150, 701, dim, 1, data="normal", mask="half")
        path(
            "integer",
            check_index_search,
            kind,
            ("inverted", "centred")[number % 2],
            case,
            METRICS[number % 3],
        )
    path(
        "integer", check_index_search, kind, "flat", Search(9, 9001, 4, 1), "ip", shows=["rescored"]
    )
    path(
        "integer",
        check_index_search,
        kind,
        "flat",
        Search(9, 9001, 4, 1, data="zeros", mask="half"),
        "l2",
        shows=["fell_back"],
    )
for metric in ("l2", "ip"):
    for m, dsub in ((17, 4), (40, 8)):
        path("exact", check_search, "knn", Search(70, 3001, m, dsub), metric, shows=["tiled"])
for kind in ROWS[:2]:
    path("bounded", hard.check_far_groups, kind, "flat", 40, shows=["zones"])
path("bounded", hard.check_far_groups, "points", "inverted", 40, shows=["list_centres"])
path("integer", hard.check_far_groups, "scalar8", "inverted", 40, shows=["zones"])
path("integer", hard.check_equal_rows, "scalar8", 33, "scale", shows=["suspects"])
path("bounded", hard.check_equal_rows, "pq", 8, None, shows=["suspects"])
# Filters, in each scan.
for scan, kinds in (("exact", KINDS), ("bounded", KINDS), ("integer", ["scalar8", "scalar4"])):
    for kind, lists in (shape for shape in SHAPES if shape[0] in kinds):
        picks = ["widened", "picked"] if lists else ["masked_by_conditions"]
        path(
            scan, filtered.mixed, kind, lists, 20, shows=[*picks, "census", "sets_hashed_by_block"]
        )
        path(scan, filtered.shared, kind, lists, True, shows=picks)
        path(scan, filtered.few_and_many_rows, kind, lists)
for kind, lists in SHAPES:
    path("fastest", filtered.few_rows_each, kind, lists, shows=["gathered"])
path("exact", filtered.shared, "pq", 24, False, shows=["masked_by_conditions"])
path("exact", filtered.long_stretch, "pq")
path("fastest", filtered.long_set, 20_000, shows=["sets_hashed_by_grid"])
path("integer", filtered.many_lists, shows=["widened"])
for bits in (0, 8, 16):
    path("fastest", filtered.counted, "pq", bits, shows=["counted"])
path("fastest", refine.test_normalize, 385)
path("fastest", refine.test_rotate, 131, 100, 70)
for bits in (8, 16):
    for dim, metric in zip((7, 100, 385), METRICS, strict=True):
        path("fastest", refine.check_refine, refine.Refine(3, 300, dim, 40), bits, metric)
for bits in (4, 8):
    for dim in (7, 64):
        path("fastest", scalar.test_decode, dim, bits)
        for dtype in FLOATS:
            path("fastest", scalar.test_encode, dim, bits, dtype)

for width in (7, 23, 24, 32, 96, 200):
    path("bounded", hamming.check_hamming, Hamming(70, 1501, width, mask="half"))
    path("exact", hamming.check_hamming, Hamming(1, 1501, width))
    stored = ["stored_distances"] * (width > 16)  # A single chunk is as quick to read again.
    path("exact", hamming.check_hamming, Hamming(60, 40_001, width), shows=stored)
for k in (100, 30_000):
    path("exact", hamming.check_hamming, Hamming(1, 30_001, 8, k, sorted=False))
    case = Hamming(3, 20_001, 8, k, sorted=False)
    path("fastest", hamming.check_hamming, case, shows=["by_counting"])

for dsub in (3, 4, 8, 16, 33, 64, 97):
    path("fastest", codec.check_encode, Codec(301, 2, dsub, data="normal"))
for dsub in (29, 64, 96, 128, 150, 256):
    path(
        "fastest",
        codec.check_assign,
        Codec(301, 1, dsub, data="near_ties"),
        2001,
        shows=["streamed"],
    )
path("fastest", codec.check_assign, Codec(30, 2, 97), 100)
for case in (
    Codec(301, 3, 4, bits=4, dtype=torch.float16, shift=True),
    Codec(301, 2, 8, bits=10, dtype=torch.bfloat16),
    Codec(301, 2, 4, data="inf"),
):
    path("fastest", codec.check_encode, case)
for dsub in (1, 2, 4, 8):
    for n, m, bits in ((301, 5, 6), (40_000, 512 // dsub, 8)):
        path("fastest", codec.test_pq_decode, Codec(n, m, dsub, bits, dtype=torch.float16))
for case in (Codec(3, 5, 4), Codec(3, 5, 3, bits=4), Codec(3, 2, 130)):
    path("fastest", codec.test_adc_table, case, "l2")
path("fastest", codec.test_pack_and_unpack, 5)
path("fastest", codec.test_residuals_are_left_by_the_assigned_centroids, 301, 37, 131)
for dtype in FLOATS:
    for sizes in ((3, 1001, 16, 8), (3, 1001, 32, 4), (2, 9, 7, 10)):
        path("fastest", codec.test_adc_scan, *sizes, dtype)
    path("fastest", codec.test_centroid_means, Codec(301, 3, 5, dtype=dtype), 37, True)
    for width in (9, 64):
        path("fastest", hamming.test_lsh_encode_equals_packbits, width, dtype)
for dtype in (*FLOATS, torch.float64):
    for shape in ((517, 100), (9, 4096), (2, 600_011)):
        path("fastest", rows.test_l2norm, shape, dtype)
        path("fastest", rows.test_argmax, shape, dtype)
for dtype in (torch.int32, torch.int64):
    path("fastest", storage.test_the_map_follows_every_write, dtype)
path("fastest", storage.test_rows_of_any_columns_are_written, 40, True)
for check in (
    storage.test_lists_of,
    storage.test_sort_few,
    storage.test_place_rows,
    storage.test_vacate_rows,
):
    path("fastest", check, 37, 300)

for dtype in FLOATS[1:]:
    for dim, dsub, group in product((64, 128), (2, 4, 8), (3, 7)):
        case = Attention(101, dim // dsub, dsub, group, dtype=dtype)
        path("fastest", check_attention, case, shows=["in_fragments"])
    for case in (Attention(101, 35, 4), Attention(70, 9, 2, 40), Attention(70, 5, 3, 130, bits=6)):
        path("fastest", check_attention, replace(case, dtype=dtype), shows=["in_tiles"])
    path("fastest", check_tiles_with_float32_codebooks, dtype, shows=["in_tiles"])
for case in (Attention(101, 35, 4), Attention(20, 1001, 3, bits=2, dtype=torch.float16)):
    path("fastest", check_attention, case, shows=["in_float32"])
for dtype in FLOATS:
    path("fastest", check_cache_attention, Attention(70, 35, 4, q=2, dtype=dtype), 131)
if torch.cuda.is_available() and has_panels():
    for dtype, m in product(FLOATS, (13, 24, 32, 48, 61)):
        path(
            "fastest", check_attention, Attention(300, m, 4, q=33, dtype=dtype), shows=["in_panels"]
        )
    for case in (Attention(8300, 5, 3, q=3, bits=6), Attention(33, 7, 2, q=3)):
        path("fastest", check_attention, case, shows=["in_panels"])

for width in (7, 12, 32):
    path("fastest", training.test_take_rows, width)
for dtype, dim in product(FLOATS, (5, 64)):
    path("fastest", training.test_row_products, dim, 6, dtype)
for metric in METRICS:
    path("fastest", training.test_gradients_of_product_codes, 4, 150, 13, 3, 9, 3, metric)
    path("fastest", training.test_gradients_of_product_codes, 3, 70, 17, 8, 8, 3, metric)
    path("fastest", training.test_query_gradients_of_other_rows, 4, metric)
path("fastest", training.test_quantize_stages, 37, 3, 5, 3, True)
path("fastest", training.test_summarize_stages, 1001, 2, 0.7)
for count in (1, 19):
    path("fastest", training.test_hash_inputs, 64, 21, count, torch.float16)
path("fastest", training.test_shortlist_logits, 9001, 7, torch.float16)
path("fastest", training.test_find_revivals, 3000, 1100, None)
path("fastest", training.test_follow_rows_in_place, "many")
path("fastest", training.test_aim_codewords, 70)
path("fastest", training.test_move_codewords, 70, True, True)


def follow(name):
    __tracebackhide__ = True
    scan, check, shown = PATHS[name]
    torch.manual_seed(0)  # whatever path came before
    with cuda_scan(scan):
        counts = check()
    assert all(counts[name] > 0 for name in shown), counts


@pytest.mark.parametrize("name", PATHS)
def test_path(name):
    follow(name)


def kernels_among(signatures):
    pattern = r"(?:void )?torchpq::cuda::(\w+_kernel(?:<.*?>)?)\(.*\)"
    tidy = (signature.replace("(anonymous namespace)::", "") for signature in signatures)
    return {match[1] for signature in tidy if (match := re.fullmatch(pattern, signature))}


def test_every_kernel_is_launched():
    library = Path(torchpq.__file__).with_name("libtorchpq.so").read_bytes()
    symbols = set(re.findall(rb"(?<=\0)_ZN7torchpq4cuda\w+_kernel\w+(?=\0)", library))
    built = kernels_among(torch._C._demangle(symbol.decode()) for symbol in symbols)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for name in PATHS:
            follow(name)
    if not has_panels():
        built = {kernel for kernel in built if "_panels_" not in kernel}
    assert len(built) > 50
    assert sorted(built ^ kernels_among(event.name for event in profiler.events())) == []
