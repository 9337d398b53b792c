"""One description of a search, from which knn, pq_search and ivfpq_search are all tested."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch

import reference
from ops.checks import assert_top_k, assert_within, holds_integers, rounding_slack
from ops.inputs import (
    Case,
    integers,
    make_lists,
    make_mask,
    make_probes,
    moved,
    quantized_data,
    shifted,
)
from ops.scans import assert_forced_scan_ran, counting


@dataclass(frozen=True)
class Search(Case):
    q: int
    n: int
    m: int
    dsub: int
    bits: int = 8
    k: int = 10
    data: str = "integers"
    mask: str | None = None
    dtype: torch.dtype = torch.float32
    shift: bool = False
    lists: int = 6
    nprobe: int = 4
    layout: str = "ragged"
    probes: str = "distinct"


def _ivf_arguments(case, queries, codebook, codes, metric):
    dim = queries.shape[1]
    # Centroids as large as the codewords vary, and integers where those are.
    centroids = integers(case.lists, dim)
    if not holds_integers(codebook):
        centroids = torch.randn(case.lists, dim) * codebook.std(1).median()
    if case.data.startswith("far"):
        origin = codebook[:, :1].round()
        centroids, codebook = centroids + origin.flatten(), codebook - origin
    if (
        metric == "ip"
    ):  # Whether inf * (centroid + residual) is NaN depends on the order of the sum.
        queries = queries.masked_fill(queries.isinf(), 0)
    probes = make_probes(case.probes, case.q, case.nprobe, case.lists)
    bounds = make_lists(case.layout, case.lists, case.n)
    return [queries, probes, centroids.to(case.dtype), codebook, codes, *bounds]


def search_arguments(op, case, metric, device):
    """Made on the CPU, so that a failure on CUDA can be studied without one."""
    sizes = case.q, case.n, case.m, case.bits, case.dsub
    queries, codebook, codes = quantized_data(case.data, *sizes)
    codebook = codebook.to(case.dtype)
    if op == "ivfpq_search":
        arguments = moved(_ivf_arguments(case, queries, codebook, codes, metric), device)
    else:
        arguments = moved([queries, codebook, codes], device)
    if op == "knn":
        arguments[1:] = [reference.pq_decode(arguments[2], arguments[1])]
    arguments += [case.k, metric, *moved([make_mask(case.mask, case.n)], device)]
    return [shifted(x) if case.shift and isinstance(x, torch.Tensor) else x for x in arguments]


def scores_and_slack(op, arguments):
    """The float64 score of every row, NaN if it is barred, and how far float32 may be from it."""
    queries, *operands, _, metric, mask = arguments
    if op == "ivfpq_search":
        probes, centroids, codebook, codes, *bounds = operands
        floats = queries, centroids, reference.pq_decode(codes, codebook)

        def score(queries, centroids, residuals):
            return reference.ivf_scores(queries, probes, centroids, residuals, *bounds, metric)
    else:
        floats = queries, operands[0] if op == "knn" else reference.pq_decode(*operands[::-1])

        def score(queries, points):
            return reference.scores(queries, points, metric)

    scores = score(*floats)
    magnitudes = scores if metric == "l2" else score(*(x.abs() for x in floats))
    slack = rounding_slack(magnitudes, queries.shape[1], holds_integers(*floats))
    return scores if mask is None else scores.masked_fill(~mask, math.nan), slack


@lru_cache(maxsize=1)
def _problem(op, case, metric, device):
    arguments = search_arguments(op, case, metric, device)
    return arguments, *scores_and_slack(op, arguments)


def check_search(op, case, metric, device):
    __tracebackhide__ = True
    arguments, scores, slack = _problem(op, case, metric, device)
    with counting() as counts:
        found = getattr(torch.ops.torchpq, op)(*arguments)
    assert_top_k(found, scores, slack, case.k, metric)
    if case.m * case.dsub <= 6400 and case.nprobe > 0:
        assert_forced_scan_ran(counts, case, case.data in ("integers", "normal"))
    return counts


def check_probe_and_search(case, metric, device):
    """It must give the bits of the three ops that it stands for."""
    __tracebackhide__ = True
    ops = torch.ops.torchpq
    queries, _, centroids, *stored, starts, ends, k, _, mask = search_arguments(
        "ivfpq_search", case, metric, device
    )
    ids = torch.randperm(case.n, device=device) + 2**40
    probes = ops.knn(queries, centroids, case.nprobe, metric)[1]
    scores, rows = ops.ivfpq_search(
        queries, probes, centroids, *stored, starts, ends, k, metric, mask
    )
    with counting() as counts:
        found = ops._probe_and_search(
            queries, centroids, *stored, ids, starts, ends, case.nprobe, k, metric, mask
        )
    assert_within(found, (scores, rows, torch.cat([ids, ids.new_tensor([-1])])[rows]))
    return counts


def assert_queries(op, arguments, found, chosen):
    """Checks only the `chosen` queries, where all their scores at once would fill the memory."""
    __tracebackhide__ = True
    batched = 2 if op == "ivfpq_search" else 1
    some = [x[chosen] for x in arguments[:batched]] + arguments[batched:]
    assert_top_k([x[chosen] for x in found], *scores_and_slack(op, some), *arguments[-3:-1])
