"""A valid call of every op, for the tests that hold for all of them."""

import pytest
import torch

import reference
import reference_training
from ops.inputs import integers, make_lists, make_mask, make_probes, moved, random_bytes

# Rows of the first argument, and rows searched: "many" reaches the paths for batches.
SIZES = {"few": (4, 300), "many": (96, 4000)}
M, BITS, DSUB, LISTS, K = 4, 8, 4, 5, 7
DIM = M * DSUB
TRAINING_OPS = [
    "_take_rows", "_row_products", "_query_gradients", "_hash_inputs", "_shortlist_logits",
    "_codebook_gradients", "_quantize_stages", "_summarize_stages", "_follow_rows",
    "_find_revivals", "_aim_codewords", "_move_codewords",
]  # fmt: skip
ATTENTION_OPS = ["pq_attention", "_attend_to_cache"]
OPS = [
    "pq_encode", "pq_decode", "pack_codes", "unpack_codes", "adc_table", "adc_scan", "knn",
    "pq_search", "ivfpq_search", "l2norm", "argmax", "lsh_encode", "hamming_topk", "_assign",
    "_centroid_means", "_probe_and_search", "sq_encode", "sq_decode", "_search_pq_codes",
    "_search_points", "_search_scalar_codes", "_search_bits", "_refine", "_normalize", "_rotate",
    "_count_pq_codes", "_count_points", "_count_scalar_codes", "_count_bits", "_residuals",
    *ATTENTION_OPS, *TRAINING_OPS,
]  # fmt: skip
# These take no batch, and some write in place. test_storage.py has them.
STORAGE_OPS = [
    "_map_ids",
    "_find_ids",
    "_lists_of",
    "_sort_few",
    "_place_rows",
    "_vacate_rows",
    "_write_rows",
]
ALL_OPS = [*OPS, *STORAGE_OPS, "_follow_rows_in_place"]
PUBLIC_OPS = [op for op in OPS if not op.startswith("_")]
every_op = pytest.mark.parametrize("op", OPS)
every_size = pytest.mark.parametrize("size", SIZES)


def sample(op, device, size="few", draw=integers):
    """Arguments by name. With small integers, the default, results are exact in any dtype."""
    if op.startswith("_count_"):
        return _count_sample(op, device, size, draw)
    batch, rows = SIZES[size]
    if op in TRAINING_OPS:
        return changed(_training_sample(op, batch, rows, draw), lambda x: x.to(device))
    if op in ATTENTION_OPS:
        return _attention_sample(op, device, batch // 4, rows, draw)
    if size == "many" and op in ("pq_encode", "_assign", "_centroid_means"):
        batch = 20_000 if device == "cuda" else 1000
    x, codebook = draw(batch, DIM), draw(M, 2**BITS, DSUB)
    codes, mask = random_bytes(rows, M), make_mask("half", rows)
    search = {"k": K, "metric": "l2", "mask": mask}
    starts, ends = make_lists("ragged", LISTS, rows)
    lists = {"centroids": draw(LISTS, DIM), "list_starts": starts, "list_ends": ends, "nprobe": 3}
    inverted = {"ids": 3 * torch.randperm(rows), **lists, "count": 0, **search}
    flat = inverted | dict.fromkeys(lists) | {"nprobe": 0, "count": rows - 9}
    scalar = {"codes": random_bytes(rows, DIM // 2), "scales": draw(rows)}
    fine = {
        "vectors": random_bytes(rows, DIM),
        "vector_scales": draw(rows),
        "vector_center": draw(DIM),
    }
    refined = {"rotation": None, "refine": 3, **fine}
    arguments = {
        "_normalize": {"x": x},
        "_rotate": {"x": x, "rotation": draw(DIM + 3, DIM)},
        "_refine": {"queries": x, "rows": torch.rand(batch, 50).argsort(1) - 1, **fine, "k": K},
        "_search_bits": {
            "queries": x,
            "hashed": random_bytes(batch, M),
            "codes": codes,
            **flat,
            **refined,
        },
        "sq_encode": {"x": x, "bits": 8},
        "sq_decode": {name: x[:batch] for name, x in scalar.items()} | {"dim": DIM, "bits": 4},
        "_search_pq_codes": {"queries": x, "codebook": codebook, "codes": codes, **flat, **refined}
        | {"rotation": draw(DIM, DIM)},
        "_search_points": {"queries": x, "points": draw(rows, DIM), **inverted},
        "_search_scalar_codes": {"queries": x, **scalar, "bits": 4, **inverted},
        "pq_encode": {"x": x, "codebook": codebook},
        "pq_decode": {"codes": codes[:batch], "codebook": codebook},
        "pack_codes": {"indices": torch.randint(32, (batch, 5)), "bits": 5},
        "unpack_codes": {"codes": codes[:batch], "m": 5, "bits": 6},
        "adc_table": {"queries": x, "codebook": codebook, "metric": "ip"},
        "adc_scan": {"table": draw(min(batch, 96), M, 2**BITS), "codes": codes},
        "knn": {"queries": x, "points": draw(rows, DIM), **search},
        "pq_search": {"queries": x, "codebook": codebook, "codes": codes, **search},
        "ivfpq_search": {
            "queries": x,
            "probes": make_probes("untidy", batch, 4, LISTS),
            "centroids": draw(LISTS, DIM),
            "codebook": codebook,
            "codes": codes,
            "list_starts": starts,
            "list_ends": ends,
            **search,
        },
        "_probe_and_search": {
            "queries": x,
            "centroids": draw(LISTS, DIM),
            "codebook": codebook,
            "codes": codes,
            "ids": 3 * torch.randperm(rows),
            "list_starts": starts,
            "list_ends": ends,
            "nprobe": 3,
            **search,
        },
        "l2norm": {"x": draw(4, rows * 25) if size == "many" else x, "squared": True},
        "argmax": {"x": draw(4, rows * 25) if size == "many" else x},
        "lsh_encode": {"x": x},
        "hamming_topk": {
            "queries": random_bytes(batch, M),
            "codes": codes,
            "k": K,
            "sorted": True,
            "mask": mask,
        },
        "_residuals": {"x": x, "centroids": draw(LISTS, DIM)},
        "_assign": {"x": x, "codebook": codebook[:, :100].contiguous()},
        "_centroid_means": {
            "x": x,
            "labels": torch.randint(K, (batch, M), dtype=torch.int32),
            "k": K,
            "weights": draw(batch, M).abs(),
        },
    }[op]
    return dict(zip(arguments, moved(arguments.values(), device), strict=True))


def _count_sample(op, device, size, draw):
    """That of its search, without refinement, and with thresholds in the place of k."""
    search = sample(op.replace("_count_", "_search_"), device, size, draw)
    typical = {"_count_bits": 14, "_count_points": 100}.get(op, 1500)
    thresholds = (draw(len(search["queries"])) + typical).to(device)
    return dict(
        ("thresholds", thresholds) if name == "k" else (name, x)
        for name, x in search.items()
        if name != "refine" and not name.startswith("vector")
    )


def _attention_sample(op, device, queries, tokens, draw):
    batch, heads = 4, 2
    arguments = {
        "queries": draw(batch, 2 * heads, queries, DIM),
        "key_codes": random_bytes(batch, heads, tokens, M),
        "value_codes": random_bytes(batch, heads, tokens, 2),
        "key_codebook": draw(heads, M, 2**BITS, DSUB),
        "value_codebook": draw(heads, 3, 32, 2),
        "starts": torch.randint(9, (batch,)),
        "ends": tokens - torch.randint(99, (batch,)),
    }
    if op == "_attend_to_cache":
        arguments |= {
            "key_basis": draw(heads, DIM, DIM).sign(),
            "value_basis": draw(heads, 6, 6),
            "keys": draw(batch, heads, 9, DIM) * 4,
            "values": draw(batch, heads, 9, 6),
            "sees": torch.rand(batch, queries, 9) < 0.7,
        }
    return {name: x.to(device) for name, x in arguments.items()} | {"scale": 0.125}


def _training_sample(op, batch, rows, draw):
    x, picks = draw(batch, DIM), torch.randint(rows, (batch, K))
    winners = {
        "queries": x,
        "upstream": draw(batch, K),
        "rows": random_bytes(batch, K, M),
        "codebook": draw(M, 2**BITS, DSUB),
        "centroids": draw(LISTS, DIM),
        "lists": picks % LISTS,
        "metric": "l2",
    }
    each, is_usable = (2, M, 16), make_mask("half", batch)
    hits, idle, is_dead = draw(*each).relu(), draw(*each).abs(), draw(*each) > 0
    return {
        "_take_rows": {"ids": picks[:, 0].clone(), "table": random_bytes(rows, 12)},
        "_row_products": {"x": x, "rows": picks, "weight": draw(rows, DIM), "bias": draw(rows)},
        "_hash_inputs": {"x": x, "projection": draw(21, DIM), "offset": draw(21)},
        "_shortlist_logits": {
            "x": x,
            "hashed": random_bytes(batch, 5),
            "codes": random_bytes(rows, 5),
            "weight": draw(rows, DIM),
            "bias": draw(rows),
            "k": K,
        },
        "_query_gradients": winners | {"scales": None, "bits": 8},
        "_codebook_gradients": winners,
        "_quantize_stages": {
            "x": x,
            "codebooks": draw(*each, DSUB),
            "mask": is_usable,
            "is_cosine": False,
            "kept": 2,
        },
        "_summarize_stages": {
            "errors": draw(2, batch, M),
            "is_usable": is_usable,
            "dim": DIM,
            "weight": 0.25,
        },
        "_follow_rows": {
            "values": draw(*each, DSUB),
            "counts": draw(*each).abs(),
            "idle": idle,
            "calls": torch.randint(99, (1,)),
            "inputs": draw(2, batch, DIM),
            "clusters": torch.randint(-1, 2 * each[2], (2, batch, M), dtype=torch.int32),
            "errors": draw(2, batch, M),
            "ends": is_usable.cumsum(0),
            "patience": 2.0,
            "weight": 0.25,
            "follows": True,
            "is_cosine": False,
        },
        "_find_revivals": {
            "hits": hits,
            "idle": idle,
            "errors": draw(2, batch, M),
            "ends": is_usable.cumsum(0),
            "calls": torch.randint(99, (1,)),
            "places": torch.tensor([[1, 2 * batch], [0, batch]]),
            "patience": 2.0,
        },
        "_aim_codewords": {
            "means": draw(*each, DSUB),
            "is_dead": is_dead,
            "candidates": torch.randint(-1, batch, (*each, 8)),
            "candidate_errors": draw(*each, 8),
            "inputs": draw(2, batch, DIM),
        },
        "_move_codewords": {
            "values": draw(*each, DSUB),
            "targets": draw(*each, DSUB),
            "counts": draw(*each).abs(),
            "hits": hits,
            "idle": idle,
            "is_dead": is_dead,
            "has_rows": torch.tensor([1.0, 0]),
            "weight": 0.25,
            "follows": True,
            "is_cosine": False,
        },
    }[op]


def tensors_in(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def changed(arguments, change, only_floats=False):
    """The arguments with `change` applied to each tensor."""
    tensors = tensors_in(arguments).items()
    return arguments | {
        n: change(x) for n, x in tensors if x.is_floating_point() or not only_floats
    }


def call(op, arguments, namespace=torch.ops.torchpq):
    """The outputs, always as a tuple."""
    outputs = getattr(namespace, op)(**arguments)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def call_reference(op, arguments):
    return call(op, arguments, reference_training if op in TRAINING_OPS else reference)
