"""Every op against its reference on inputs that Hypothesis draws. The examples are seeded."""

import math

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import reference
from ops.checks import FLOATS, assert_nearest, assert_top_k, assert_within, rounding_slack
from ops.inputs import KINDS, make_mask, moved, quantized_data, random_bytes, shifted, strided
from ops.scans import counting, cuda_scan
from ops.searches import Search, scores_and_slack, search_arguments

ops = torch.ops.torchpq
layouts = st.sampled_from([torch.clone, shifted, strided])
metrics = st.sampled_from(["l2", "ip"])
masks = st.sampled_from([None, None, "none", "few", "half", "tail"])
batches = st.integers(1, 5) | st.integers(14, 80)
row_counts = st.integers(0, 70) | st.integers(990, 2100)
ks = st.integers(0, 40) | st.integers(100, 2200)


def drawn(examples):
    """Passes the test `draw`. Tensors come from torch, under a seed that is drawn too."""

    def decorate(test):
        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(data=st.data())
        def run(data, backend):
            torch.manual_seed(data.draw(st.integers(0, 2**32)))
            test(data.draw, backend)

        return run

    return decorate


def floats(draw, device, *shape, dtypes=FLOATS):
    """Of any magnitude from 1e-15 to 1e15, or full of ties, with special values strewn in."""
    dtype = draw(st.sampled_from(dtypes))
    reach = 3 if dtype == torch.float16 else 15
    x = torch.randn(shape, dtype=torch.float64)
    x = x.round() if draw(st.booleans()) else x * 10.0 ** draw(st.integers(-reach, reach))
    for value in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, -0.0]), max_size=2)):
        x[torch.rand(shape) < 0.01] = value
    return draw(layouts)(x.to(device, dtype))


searches = st.builds(
    Search,
    q=batches,
    n=row_counts,
    m=st.integers(1, 18),
    dsub=st.integers(1, 9),
    bits=st.just(8) | st.integers(1, 11),
    k=ks,
    data=st.sampled_from(KINDS),
    mask=masks,
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    lists=st.integers(1, 12),
    nprobe=st.integers(0, 12),
    layout=st.sampled_from(["even", "ragged", "skewed"]),
    probes=st.sampled_from(["distinct", "untidy", "same"]),
)


# Batches that a bound prunes, on data whose best rows differ by less than 16 bits can tell.
pruned_searches = st.builds(
    Search,
    q=st.integers(40, 90),
    n=st.integers(2000, 6000),
    m=st.integers(4, 12),
    dsub=st.integers(1, 5),
    k=st.integers(1, 30),
    data=st.sampled_from(["near_ties", "far", "outlier_channels", "outlier_codeword"]),
    mask=st.sampled_from([None, "half"]),
)


def check_drawn_search(draw, case, device):
    op = draw(st.sampled_from(["knn", "pq_search", "ivfpq_search"]))
    metric, layout = draw(metrics), draw(layouts)
    arguments = search_arguments(op, case, metric, device)
    found = getattr(ops, op)(*(layout(x) if torch.is_tensor(x) else x for x in arguments))
    assert_top_k(found, *scores_and_slack(op, arguments), case.k, metric)


@drawn(120)
def test_searches(draw, device):
    check_drawn_search(draw, draw(searches), device)


@drawn(25)
def test_the_bound_prunes_no_winner(draw, device):
    case = draw(pruned_searches)
    with cuda_scan("bounded"), counting("product") as counts:
        check_drawn_search(draw, case, device)
    assert counts["product" if device == "cpu" else "bounded"]


@drawn(40)
def test_hamming_topk(draw, device):
    rows, width, layout = draw(row_counts), draw(st.integers(1, 140)), draw(layouts)
    queries, codes = random_bytes(draw(batches), width), random_bytes(rows, width)
    codes &= draw(st.sampled_from([0xFF, 0x01, 0x00]))  # Fewer bits, more ties.
    mask = make_mask(draw(masks), rows)
    options = draw(ks), draw(st.booleans()), mask if mask is None else layout(mask.to(device))
    arguments = layout(queries.to(device)), layout(codes.to(device)), *options
    assert_within(ops.hamming_topk(*arguments), reference.hamming_topk(*arguments))


@drawn(60)
def test_codec(draw, device):
    m, bits, dsub = draw(st.integers(1, 12)), draw(st.integers(1, 10)), draw(st.integers(1, 18))
    x = floats(draw, device, draw(batches), m * dsub)
    codebook = floats(draw, device, m, 2**bits, dsub)
    codes = draw(layouts)(ops.pq_encode(x, codebook))
    indices = ops.unpack_codes(codes, m, bits)
    assert_nearest(indices, x, codebook)
    assert_within(ops._assign(x, codebook), indices)
    assert_within(codes, reference.pack_codes(indices, bits))
    assert_within(ops.pack_codes(draw(layouts)(indices), bits), codes)
    assert_within(ops.pq_decode(codes, codebook), reference.pq_decode(codes, codebook))

    metric = draw(metrics)
    table, wanted = (by.adc_table(x, codebook, metric) for by in (ops, reference))
    sizes = wanted if metric == "l2" else reference.adc_table(x.abs(), codebook.abs(), "ip")
    assert_within(table, wanted, rounding_slack(sizes, dsub, False))


@drawn(12)
def test_the_bound_rules_out_no_nearest_codeword(draw, device):
    rows = draw(st.integers(300, 900)) * (
        20 if device == "cuda" else 1
    )  # enough for a bound to pay
    kind, m, dsub = draw(st.sampled_from(KINDS)), draw(st.integers(1, 4)), draw(st.integers(1, 18))
    x, codebook, _ = moved(quantized_data(kind, rows, 1, m, 8, dsub), device)
    with counting() as counts:
        assert_nearest(ops.pq_encode(draw(layouts)(x), codebook).long(), x, codebook)
    assert device == "cuda" or dsub == 1 or counts["shortcut"]


@drawn(30)
def test_centroid_means(draw, device):
    rows, m, dsub = draw(row_counts), draw(st.integers(1, 6)), draw(st.integers(1, 40))
    k, layout = draw(st.integers(1, 300)), draw(layouts)
    scale = 10.0 ** draw(st.integers(-15, 15))
    x = torch.randn(rows, m * dsub, device=device) * scale
    labels = torch.randint(-1, k + 1, (rows, m), dtype=torch.int32, device=device)
    weights = torch.rand(rows, m, device=device) + 0.1 if draw(st.booleans()) else None
    means, totals = ops._centroid_means(layout(x), layout(labels), k, weights)
    wanted_means, wanted_totals = reference._centroid_means(x, labels, k, weights)
    assert_within(totals, wanted_totals, 1e-6 * wanted_totals, "totals")
    assert_within(means, wanted_means, 5e-6 * scale, "means")


@drawn(30)
def test_adc_scan(draw, device):
    m, bits = draw(st.integers(1, 20)), draw(st.integers(1, 10))
    heads = st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)])
    table = floats(
        draw, device, *draw(heads), draw(st.integers(0, 9)), m, 2**bits, dtypes=FLOATS[:2]
    )
    codes = random_bytes(*draw(heads), draw(st.integers(0, 300)), math.ceil(m * bits / 8))
    codes = draw(layouts)(codes.to(device))
    slack = rounding_slack(reference.adc_scan(table.abs(), codes), m, False)
    assert_within(ops.adc_scan(table, codes), reference.adc_scan(table, codes), slack)


@drawn(80)
def test_row_ops(draw, device):
    shape = draw(st.integers(0, 40)), draw(st.integers(1, 140) | st.integers(1000, 9000))
    x = floats(draw, device, *shape, dtypes=[*FLOATS, torch.float64])
    assert_within(ops.argmax(x), x.argmax(-1))
    squared = draw(st.booleans())
    wanted = reference.l2norm(x, squared)
    assert_within(ops.l2norm(x, squared), wanted, rounding_slack(wanted, shape[1], False))
    if x.dtype != torch.float64:
        assert_within(ops.lsh_encode(x), reference.lsh_encode(x))
