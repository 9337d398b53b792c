"""Builds a Faiss index from a module."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchpq._faiss.bindings import fill, library, name_of, require
from torchpq._faiss.codes import HALF_TYPES
from torchpq._faiss.importing import Converted
from torchpq.nn import HammingIndex, IVFSQIndex, SQIndex
from torchpq.nn._geometry import unit
from torchpq.nn._indexes.refinement import decoded_vectors

State = dict[str, Tensor]


def to_faiss(module: Converted) -> Any:
    """A Faiss CPU index with the codes or vectors, ids and ``nprobe`` of the index ``module``.

    Rotation and the cosine metric become an ``IndexPreTransform``, and ``refine`` an
    ``IndexRefine``. Ids that Faiss would not otherwise keep go into an ``IDMap2``. Fields stay
    behind, with a warning. ``SQIndex`` and ``IVFSQIndex`` have no equivalent, and raise.
    """
    library()
    if not isinstance(module, Converted):
        is_scalar = isinstance(module, SQIndex | IVFSQIndex)
        reason = ", whose scale for each vector no Faiss index has" if is_scalar else ""
        raise TypeError(
            "to_faiss takes FlatIndex, IVFFlatIndex, PQIndex, IVFPQIndex or HammingIndex, got "
            f"{name_of(module)}{reason}"
        )
    state = {name: value.cpu() for name, value in module.state_dict().items()}
    ids = state["ids"]
    # Only lists hold ids, and a refining index needs row numbers there.
    keeps_ids, row_numbers = (
        module._has_lists and module.refine == 0,
        torch.arange(len(ids), device="cpu"),
    )
    if isinstance(module, HammingIndex):
        index = _binary(module, state)
    else:
        index = _of_floats(module, state, ids if keeps_ids else row_numbers)
    if not (keeps_ids or torch.equal(ids, row_numbers)):
        index = _with_ids(index, ids)
    if module.fields:
        warnings.warn(
            f"Faiss has no fields, so {', '.join(module.fields)} stay behind; see get_fields",
            stacklevel=2,
        )
    return index


def _binary(module: HammingIndex, state: State) -> Any:
    require(module.refine == 0, module, f"it has refine={module.refine}")
    problem = "it centres or rotates its vectors, and IndexBinaryFlat takes only codes"
    require("rotation" not in state and not state["center"].any(), module, problem)
    index = library().IndexBinaryFlat(8 * state["codes"].size(1))
    fill(index.xb, state["codes"])
    index.ntotal = module.ntotal
    return index


def _of_floats(module: Any, state: State, ids: Tensor) -> Any:
    faiss = library()
    require(state["fitted"] or not module._needs_fit, module, "it is not fitted")
    metric = faiss.METRIC_L2 if module.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    index = _filled(_blank(module, state, metric), state, ids)
    if "rotation" in state:
        rotation = faiss.OPQMatrix(module.dim, module.m, module._width)
        fill(rotation.A, state["rotation"])
        rotation.is_trained = rotation.is_orthonormal = True
        index = faiss.IndexPreTransform(rotation, index)
    if module.refine > 0:
        vectors = decoded_vectors(state["vectors"], state["vector_scales"], state["vector_center"])
        second = _holding(unit(vectors) if module.metric == "cosine" else vectors, metric)
        index = faiss.IndexRefine(index, second)
        index.k_factor = module.refine
    if module.metric == "cosine":
        index = index if name_of(index) == "IndexPreTransform" else faiss.IndexPreTransform(index)
        index.prepend_transform(faiss.NormalizationTransform(module.dim))
    return index


def _holding(vectors: Tensor, metric: int) -> Any:
    index = library().IndexFlat(vectors.size(1), metric)
    index.add(vectors.numpy())
    return index


def _blank(module: Any, state: State, metric: int) -> Any:
    """A trained index without rows."""
    faiss, width = library(), module._width
    lists = (_holding(state["centroids"], metric), width, module.nlist) if module._has_lists else ()
    if "codebook" in state:
        kind = faiss.IndexIVFPQ if lists else faiss.IndexPQ
        index = kind(*(lists or [width]), module.m, module.bits, metric)
        fill(index.pq.centroids, state["codebook"])
        if lists:
            index.precompute_table()
    elif module.dtype == torch.float32:
        index = faiss.IndexIVFFlat(*lists, metric) if lists else faiss.IndexFlat(width, metric)
    else:
        name = next(name for name, dtype in HALF_TYPES.items() if dtype == module.dtype)
        half = getattr(faiss.ScalarQuantizer, name)
        if lists:
            by_residual = False
            index = faiss.IndexIVFScalarQuantizer(*lists, half, metric, by_residual)
        else:
            index = faiss.IndexScalarQuantizer(width, half, metric)
    index.is_trained = True
    if lists:
        index.nprobe = module.nprobe
    return index


def _filled(index: Any, state: State, ids: Tensor) -> Any:
    pointer = library().swig_ptr
    rows = state["codes"] if "codes" in state else state["points"].view(torch.uint8)
    if "list_starts" in state:
        bounds = zip(state["list_starts"].tolist(), state["list_ends"].tolist(), strict=True)
        for number, (start, end) in enumerate(bounds):
            own_ids, own_rows = ids[start:end].numpy(), rows[start:end].numpy()
            index.invlists.add_entries(number, end - start, pointer(own_ids), pointer(own_rows))
    else:
        fill(index.codes, rows)
    index.ntotal = len(ids)
    return index


def _with_ids(index: Any, ids: Tensor) -> Any:
    faiss = library()
    index.ntotal = 0  # an IDMap wraps only an index that says it is empty
    is_binary = isinstance(index, faiss.IndexBinary)
    wrapper = faiss.IndexBinaryIDMap2(index) if is_binary else faiss.IndexIDMap2(index)
    fill(wrapper.id_map, ids)
    wrapper.ntotal = index.ntotal = len(ids)
    wrapper.construct_rev_map()
    return wrapper
