"""Small indexes of every kind, and a float64 search of their state dicts to hold them against."""

import copy
import functools
import math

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
LAYERS = ["quantizer", "embedding", "shortlist"]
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
    if kind == "embedding":
        table = torch.nn.Embedding.from_pretrained(vectors(40, 0, device), False, padding_idx=1)
        return PQEmbedding.from_embedding(table, 4, 3), torch.arange(batch, device=device)
    linear = torch.nn.Linear(DIM, 40, device=device)
    return ShortlistLinear.from_linear(linear, hash_bits=32, k=6), x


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


def expected_search(index, queries, k=None, allow=None, exclude=None):
    state, k = index.state_dict(), index.k if k is None else k
    metric = getattr(index, "metric", "ip")
    direction = "l2" if metric == "l2" else "ip"
    exact = queries.double()
    if isinstance(index, HammingIndex):
        first = "l2"
        scores = reference.hamming_distances(hashed(state, queries), state["codes"])
    else:
        first, scores = direction, pair_scores(exact, decoded_rows(state), metric)

    barred = torch.zeros_like(scores, dtype=torch.bool)
    if "centroids" in state:
        centroids = state["centroids"].double()
        if "rotation" in state:
            centroids = centroids @ state["rotation"].double()
        probes = reference.knn(exact, centroids, index.nprobe, direction)[1]
        barred |= (probes[..., None] != lists_in(state)).all(1)
    if allow is not None:
        barred |= ~torch.isin(state["ids"], allow)
    if exclude is not None:
        barred |= (exclude[..., None] == state["ids"]).any(-2)
    scores, rows = reference.top_k(
        scores.masked_fill(barred, math.nan), k * (index.refine or 1), first
    )

    if index.refine:
        barred = (rows[..., None] != torch.arange(index.ntotal, device=rows.device)).all(1)
        scores = pair_scores(exact, refining_rows(state), metric)
        scores, rows = reference.top_k(scores.masked_fill(barred, math.nan), k, direction)
    elif isinstance(index, HammingIndex):
        scores = scores.clamp_max(reference.INT32_MAX).int()
    return scores, torch.cat([state["ids"], state["ids"].new_tensor([-1])])[rows]


def assert_searches_right(index, queries, k=None, allow=None, exclude=None):
    scores, ids = index(queries, k, allow, exclude)
    expected_scores, expected_ids = expected_search(index, queries, k, allow, exclude)
    if expected_scores.is_floating_point():
        expected_scores = expected_scores.float()
    torch.testing.assert_close(scores, expected_scores, rtol=1e-5, atol=2e-5)
    # Ids may differ only where two unequal scores are within rounding of each other.
    for query, slot in (ids != expected_ids).nonzero().tolist():
        more = expected_search(index, queries, ids.size(1) + 1, allow, exclude)[0][query].double()
        gaps = (more - more[slot]).abs()
        assert ((gaps > 0) & (gaps < 2e-5)).any(), (query, slot, ids, expected_ids)
    return scores, ids
