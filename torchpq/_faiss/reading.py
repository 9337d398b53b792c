"""Reads each class of Faiss index. A wrapper reads the index within it, and amends the result."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._faiss import codes
from torchpq._faiss.bindings import downcast, library, name_of, refusal, require, tensor_of
from torchpq._faiss.contents import Contents
from torchpq._faiss.transforms import behind


def contents_of(index: Any) -> Contents:
    own = downcast(index)
    if (read := _READERS.get(name_of(own))) is None:
        hint = "; call faiss.index_gpu_to_cpu first" if name_of(own).startswith("Gpu") else ""
        raise TypeError(f"Faiss's {name_of(own)} cannot be converted{hint}")
    return read(own)


def _metric(index: Any) -> str:
    faiss = library()
    metric = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "ip"}.get(index.metric_type, "")
    require(metric, index, f"its metric_type {index.metric_type} is neither L2 nor inner product")
    return metric


def _flat(index: Any) -> Contents:
    require(index.is_trained, index, "it is not trained")
    if name_of(index) == "IndexPQ":
        require(index.search_type == index.ST_PQ, index, "its search_type is not ST_PQ")
    rows, codebook = codes.interpreted(index, codes.flat_codes(index))
    return Contents(index.d, _metric(index), rows, torch.arange(len(rows)), codebook)


def _inverted(index: Any) -> Contents:
    require(index.is_trained, index, "it is not trained")
    stored, ids, lists = codes.listed_codes(index)
    rows, codebook = codes.interpreted(index, stored)
    contents = Contents(index.d, _metric(index), rows, ids, codebook)
    # An IndexIVFFlat ignores this flag.
    holds_residuals = index.by_residual and name_of(index) != "IndexIVFFlat"
    if codebook is not None and not holds_residuals:
        return contents  # flat, because the search ops add a list's centroid to its codes
    centroids = _vectors_of(index.quantizer, index, "quantizer")
    problem = f"its quantizer has {len(centroids)} centroids for {index.nlist} lists"
    require(len(centroids) == index.nlist, index, problem)
    if codebook is None and holds_residuals:
        rows = centroids[lists].add_(rows)  # float32, as half precision would round them again
    return replace(contents, rows=rows, centroids=centroids, lists=lists, nprobe=index.nprobe)


def _vectors_of(part: Any, owner: Any, role: str) -> Tensor:
    """All vectors of an index that numbers them from 0, whatever its class."""
    faiss = library()
    if isinstance(downcast(part), faiss.IndexRefine):
        return _vectors_of(downcast(part).refine_index, owner, role)
    if faiss.try_extract_index_ivf(part) is not None:  # Faiss finds no row of a list by its id
        contents = contents_of(part).decoded()
        ids, order = contents.ids.sort()
        require(torch.equal(ids, torch.arange(len(ids))), owner, f"its {role} has other ids")
        return contents.rows[order].float()
    try:
        # Not reconstruct_n, which ends the process where it cannot do its work.
        return torch.as_tensor(part.reconstruct_batch(np.arange(part.ntotal)))
    except RuntimeError as error:
        problem = f"Faiss cannot reconstruct the vectors of its {role} ({name_of(downcast(part))})"
        raise refusal(owner, problem) from error


def _looked_up(table: Tensor, rows: Tensor, index: Any, what: str) -> Tensor:
    is_complete = bool(((rows >= 0) & (rows < len(table))).all())
    require(is_complete, index, f"it lacks the {what} of some rows of the index within it")
    return table[rows]


def _with_ids(index: Any) -> Contents:
    contents = contents_of(index.index)
    return replace(contents, ids=_looked_up(tensor_of(index.id_map), contents.ids, index, "ids"))


def _transformed(index: Any) -> Contents:
    contents = contents_of(index.index)
    for step in reversed(range(index.chain.size())):
        contents = behind(library().downcast_VectorTransform(index.chain.at(step)), contents)
    return contents


def _refined(index: Any) -> Contents:
    base, second = contents_of(index.base_index), downcast(index.refine_index)
    vectors = _looked_up(_vectors_of(second, index, "refine_index"), base.ids, index, "vectors")
    # The second index gives the scores, and an L2norm in the first alone does not reach them.
    is_wrapped = name_of(second) == "IndexPreTransform"
    base = replace(base, metric=contents_of(second).metric if is_wrapped else _metric(second))
    if base.codebook is None:  # whole vectors need no second stage
        return base.with_whole(vectors)
    return replace(base, refinement=vectors, refine=max(1, math.ceil(index.k_factor)))


def _storage(index: Any) -> Contents:
    require(index.storage is not None, index, "it was saved without its vectors")
    return contents_of(index.storage)


def _binary_flat(index: Any) -> Contents:
    rows = tensor_of(index.xb).view(index.ntotal, index.code_size)
    return Contents(index.d, "hamming", rows, torch.arange(len(rows)))


def _binary_inverted(index: Any) -> Contents:
    return Contents(index.d, "hamming", *codes.listed_codes(index)[:2])


def _binary_hashed(index: Any) -> Contents:
    return Contents(index.d, "hamming", *codes.hashed_codes(index))


def _binary_as_floats(index: Any) -> Contents:
    signs = _vectors_of(index.index, index, "float index").numpy() > 0
    rows = torch.from_numpy(np.packbits(signs, axis=1, bitorder="little"))
    return Contents(index.d, "hamming", rows, torch.arange(len(rows)))


_READERS: dict[str, Callable[[Any], Contents]] = {
    "Index" + name: read
    for read, names in {
        _flat: "Flat FlatL2 FlatIP ScalarQuantizer PQ PQFastScan",
        _inverted: "IVFFlat IVFScalarQuantizer IVFPQ IVFPQFastScan",
        _with_ids: "IDMap IDMap2 BinaryIDMap BinaryIDMap2",
        _transformed: "PreTransform",
        _refined: "Refine RefineFlat",
        _storage: "HNSW HNSWFlat HNSWSQ HNSWPQ BinaryHNSW BinaryMultiHash",
        _binary_flat: "BinaryFlat",
        _binary_inverted: "BinaryIVF",
        _binary_hashed: "BinaryHash",
        _binary_as_floats: "BinaryFromFloat",
    }.items()
    for name in names.split()
}
