"""Small indexes of every kind, and a float64 search of their state dicts to hold them against."""

import copy
import functools
import math
import operator

import pytest
import torch
from torch.nn.functional import normalize

import reference
from torchpq.nn import (
    FlatIndex,
    HammingIndex,
    IVFFlatIndex,
    IVFPQIndex,
    IVFSQIndex,
    PQEmbedding,
    PQIndex,
    ProductQuantizer,
    ShortlistLinear,
    SQIndex,
    VectorQuantizer,
)

DIM = 12
MAKERS = {
    "flat": lambda: PQIndex(DIM, 4, 4),
    "flat-ip-rotate": lambda: PQIndex(DIM, 3, 5, metric="ip", rotate=True),
    "flat-narrow": lambda: PQIndex(DIM, 4, 4, rotate_to=8),
    "flat-cosine-refine": lambda: PQIndex(DIM, 4, 4, metric="cosine", refine=3),
    "ivf": lambda: IVFPQIndex(DIM, 8, 4, 4, nprobe=3),
    # Only among many lists is the reserve large enough for one to move there.
    "ivf-ip": lambda: IVFPQIndex(DIM, 64, 6, 3, metric="ip", nprobe=20),
    "ivf-cosine-rotate": lambda: IVFPQIndex(DIM, 8, 4, 4, metric="cosine", nprobe=3, rotate=True),
    "ivf-rotate-refine": lambda: IVFPQIndex(DIM, 8, 4, 4, nprobe=3, rotate=True, refine=3),
    "hamming": lambda: HammingIndex(DIM),
    "hamming-rotate-refine": lambda: HammingIndex(DIM, hash_bits=40, refine=3),
    "points-cosine": lambda: FlatIndex(DIM, metric="cosine"),
    "points-ivf-half": lambda: IVFFlatIndex(DIM, 8, nprobe=3, dtype=torch.float16),
    "scalar": lambda: SQIndex(DIM),
    "scalar-ivf-ip": lambda: IVFSQIndex(DIM, 8, 4, metric="ip", nprobe=3),
    "scalar-cosine-refine": lambda: SQIndex(DIM, 4, metric="cosine", refine=3, refine_bits=8),
}
QUANTIZED = [name for name in MAKERS if name.startswith(("flat", "ivf"))]
LAYERS = ["quantizer", "embedding", "shortlist", "stages"]
every_module = pytest.mark.parametrize("kind", [*MAKERS, *LAYERS])
every_kind = pytest.mark.parametrize("kind", MAKERS)
quantized_kinds = pytest.mark.parametrize("kind", QUANTIZED)
MAIN = ["flat", "ivf-rotate-refine", "ivf-ip", "hamming", "points-ivf-half", "scalar"]
main_kinds = pytest.mark.parametrize("kind", MAIN)


def vectors(count, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(count, DIM, generator=generator) + 0.3).to(device)


@functools.cache
def _fitted(kind, device):
    return MAKERS[kind]().to(device).fit(vectors(400, 0))


def fitted(kind, device="cpu"):
    return copy.deepcopy(_fitted(kind, device))


def _fill(index, values_of):
    x, ids = vectors(300, 1), torch.arange(300) * 3
    x[-7:] = x[0] + x[-7:] / 100  # overflows one list
    for rows in torch.arange(300).split([60, 30, 203, 7]):
        index.add(x[rows], ids[rows], fields=values_of(ids[rows]))
    return index


def filled(kind, device="cpu"):
    """300 vectors under ids 0, 3, 6, ..., added in pieces so that lists have moved."""
    return _fill(fitted(kind, device), lambda ids: None)


FIELDS = {"shop": torch.int64, "price": torch.float32, "tags": torch.int64}


def field_values(ids):
    """What `labelled` stores under these ids."""
    return {"shop": ids % 7, "price": (ids * 37 % 100) / 4, "tags": ids % 16 - 2**62 * (ids % 2)}


@functools.cache
def _fitted_with_fields(kind, device):
    plain = MAKERS[kind]()
    return type(plain)(**plain._settings(), fields=FIELDS).to(device).fit(vectors(400, 0))


def fitted_with_fields(kind, device="cpu"):
    return copy.deepcopy(_fitted_with_fields(kind, device))


def labelled(kind, device="cpu"):
    """As `filled`, with FIELDS."""
    return _fill(fitted_with_fields(kind, device), field_values)


def module_and_input(kind, device="cpu", batch=5):
    """A working module of any kind in MAKERS or LAYERS, and something to call it on."""
    x = vectors(batch, 2, device)
    if kind in MAKERS:
        return filled(kind, device), x
    if kind == "quantizer":
        return ProductQuantizer(DIM, 4, 4, rotate=True).to(device).fit(vectors(100, 0)), x
    if kind == "stages":
        layer = VectorQuantizer(DIM, 7, stages=2, groups=3).to(device)
        layer(vectors(100, 0, device))
        return layer.eval(), x
    if kind == "embedding":
        table = torch.nn.Embedding.from_pretrained(vectors(40, 0, device), False, padding_idx=1)
        return PQEmbedding.from_embedding(table, 4, 3), torch.arange(batch, device=device)
    linear = torch.nn.Linear(DIM, 40, device=device)
    return ShortlistLinear.from_linear(linear, hash_bits=32, k=6), x


class Calls(torch.nn.Module):
    """A model whose forward is one method of a layer."""

    def __init__(self, layer, method):
        super().__init__()
        self.layer, self.method = layer, method

    def forward(self, x):
        return getattr(self.layer, self.method)(x)


def four_corners(device, rows=((0, 0), (0, 10), (10, 0), (10, 10)), **settings):
    """A flat index whose two sub-codebooks are both (0, 10)."""
    index = PQIndex(2, 2, 1, **settings).to(device).fit(torch.tensor([[0.0, 0], [10, 10]]))
    index.codebook.copy_(torch.tensor([[0.0], [10]]))
    index.add(torch.tensor(rows))
    return index


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def lists_in(state):
    rows = torch.arange(len(state["ids"]), device=state["ids"].device)[:, None]
    return ((state["list_starts"] <= rows) & (rows < state["list_ends"])).byte().argmax(1)


def decoded_rows(state, codebook=None):
    """Every row in the input's space, in float64."""
    if "points" in state:
        return state["points"].double()
    if "scales" in state:
        rows = reference.sq_decode(state["codes"], state["scales"], DIM, int(state["bits"]))
        rows = rows.double() + state.get("center", 0)
    else:
        codebook = state["codebook"].double() if codebook is None else codebook
        rows = reference.pq_decode(state["codes"], codebook)
    if "centroids" in state:
        rows = rows + state["centroids"][lists_in(state)]
    return rows @ state["rotation"].double() if "rotation" in state else rows


def refining_rows(state):
    values = state["vectors"] if int(state["refine_bits"]) == 16 else state["vectors"].char()
    return state["vector_center"] + values.double() * state["vector_scales"][:, None]


def pair_scores(queries, rows, metric):
    """Each of `queries [..., D]` against its own `rows [..., R, D]`."""
    queries = queries.unsqueeze(-2)
    if metric == "cosine":
        queries, rows = normalize(queries, dim=-1), normalize(rows, dim=-1)
    return ((queries - rows).square() if metric == "l2" else queries * rows).sum(-1)


def hashed(state, x):
    x = (x - state["center"]).double()
    return reference.lsh_encode(x @ state["rotation"].double().T if "rotation" in state else x)


TESTS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda column, values: (column == values).any(-2),
    "not in": lambda column, values: (column != values).all(-2),
    "has_all": lambda column, bits: column & bits == bits,
    "has_any": lambda column, bits: column & bits != 0,
    "has_none": lambda column, bits: column & bits == 0,
}


def passing(state, allow=None, where=None):
    """Whether each row passes, `[N]` or `[queries, N]`."""
    ids, where = state["ids"], dict(where or {})
    passes = torch.ones_like(ids, dtype=torch.bool)
    if allow is not None:
        allow = allow.nonzero().flatten() if allow.dtype == torch.bool else allow
        passes = TESTS["in"](ids, allow[..., None])
    for key, value in where.items():
        field, test = key.split(" ", 1)
        column = ids if field == "id" else state[f"field_{field}"]
        value = torch.as_tensor(value, dtype=column.dtype, device=column.device)
        passes = passes & TESTS[test](column, value[..., None])
    return passes


def probed(index, state, queries, nprobe, passes=None, least=0):
    """Whether each query sees each row. Given `passes`, by the rule of csrc/kernels/filter.h."""
    if "centroids" not in state:
        return torch.ones(len(queries), len(state["ids"]), dtype=torch.bool, device=queries.device)
    centroids = state["centroids"].double()
    centroids = centroids @ state["rotation"].double() if "rotation" in state else centroids
    metric, lists = "l2" if index.metric == "l2" else "ip", lists_in(state)
    ranks = reference.knn(queries.double(), centroids, len(centroids), metric)[1].argsort()[
        :, lists
    ]
    is_near = ranks < (nprobe or index.nprobe)
    if passes is None:
        return is_near
    passes = passes.expand_as(ranks).long()
    by_rank = ranks.new_zeros(len(queries), len(centroids)).scatter_add(1, ranks, passes)
    passed_before = (by_rank.cumsum(1) - by_rank).gather(1, ranks)
    return is_near | (passed_before < is_near.sum(1).clamp(min=least)[:, None])


def first_scores(index, state, queries):
    """Of every row by its codes, and the metric by which they rank."""
    if isinstance(index, HammingIndex):
        return reference.hamming_distances(hashed(state, queries), state["codes"]), "l2"
    scores = pair_scores(queries.double(), decoded_rows(state), index.metric)
    return scores, "l2" if index.metric == "l2" else "ip"


def refined_scores(index, state, queries):
    metric = getattr(index, "metric", "ip")
    scores = pair_scores(queries.double(), refining_rows(state), metric)
    return scores, "l2" if metric == "l2" else "ip"


def expected_search(index, queries, k=None, allow=None, exclude=None, where=None, nprobe=None):
    state, k = index.state_dict(), index.k if k is None else k
    passes, candidates = passing(state, allow, where), k * (index.refine or 1)
    least = candidates + (0 if exclude is None else (exclude >= 0).sum(-1))
    widens = allow is not None or bool(where)
    passes = passes & probed(index, state, queries, nprobe, passes if widens else None, least)
    if exclude is not None:
        passes &= TESTS["not in"](state["ids"], exclude[..., None])
    scores, direction = first_scores(index, state, queries)
    scores, rows = reference.top_k(scores.masked_fill(~passes, math.nan), candidates, direction)

    if index.refine:
        barred = (rows[..., None] != torch.arange(index.ntotal, device=rows.device)).all(1)
        scores, direction = refined_scores(index, state, queries)
        scores, rows = reference.top_k(scores.masked_fill(barred, math.nan), k, direction)
    elif isinstance(index, HammingIndex):
        scores = scores.clamp_max(reference.INT32_MAX).int()
    return scores, torch.cat([state["ids"], state["ids"].new_tensor([-1])])[rows]


def assert_searches_right(index, queries, k=None, *filters, **named):
    scores, ids = index(queries, k, *filters, **named)
    expected_scores, expected_ids = expected_search(index, queries, k, *filters, **named)
    if expected_scores.is_floating_point():
        expected_scores = expected_scores.float()
    torch.testing.assert_close(scores, expected_scores, rtol=1e-5, atol=2e-5)
    # Ids may differ only where two unequal scores are within rounding of each other.
    for query, slot in (ids != expected_ids).nonzero().tolist():
        more = expected_search(index, queries, ids.size(1) + 1, *filters, **named)[0][
            query
        ].double()
        gaps = (more - more[slot]).abs()
        assert ((gaps > 0) & (gaps < 2e-5)).any(), (query, slot, ids, expected_ids)
    return scores, ids


def final_scores(index, queries):
    """Of every row, as a range search gives them, and the metric by which they rank."""
    return (refined_scores if index.refine else first_scores)(index, index.state_dict(), queries)


def thresholds_at(index, queries, ranks):
    """For each query, the score of the row of that rank among all."""
    scores, direction = final_scores(index, queries)
    ranked = scores.sort(descending=direction != "l2").values
    return ranked[torch.arange(len(queries)), ranks].float()


def assert_ranges_right(
    index, queries, threshold, allow=None, exclude=None, where=None, nprobe=None, limit=None
):
    """Each query's result must be the start of the true ranking, cut within rounding of there."""
    found = index.range_search(queries, threshold, allow, exclude, where, nprobe, limit)
    (offsets, scores, ids), state = found, index.state_dict()
    passes = passing(state, allow, where) & probed(index, state, queries, nprobe)
    if exclude is not None:
        passes &= TESTS["not in"](state["ids"], exclude[..., None])
    exact, direction = final_scores(index, queries)
    is_hamming = isinstance(index, HammingIndex) and not index.refine
    sign, slack = 1 if direction == "l2" else -1, 0 if is_hamming else 1e-4
    bounds = sign * torch.as_tensor(threshold, dtype=torch.float32).expand(len(queries))
    assert scores.dtype == (torch.int32 if is_hamming else torch.float32)
    assert (len(offsets), offsets[0], offsets[-1]) == (len(queries) + 1, 0, len(ids))
    for query, (first, last) in enumerate(offsets.unfold(0, 2, 1).tolist() if len(queries) else []):
        own, bound = sign * scores[first:last].double(), bounds[query].item()
        true = sign * exact[query, passes[query]]
        by_id = dict(zip(state["ids"][passes[query]].tolist(), true.tolist(), strict=True))
        least, most = (true.sort().values[:limit].le(bound + it).sum() for it in (-slack, slack))
        assert least <= len(own) <= most
        assert (own <= bound).all()
        assert (own.diff() >= 0).all()
        for wanted in (true.sort().values[: len(own)], map(by_id.pop, ids[first:last].tolist())):
            assert own.tolist() == pytest.approx([*map(float, wanted)], abs=slack)
    return found
